// Values by the address of their tensor.

#pragma once

#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

namespace pagepool {

// A general hash map was a third of the cost of the ledger. Here an insertion looks at nothing, a
// chain has the latest tensor first, and the slot that was vacated last, which is in the CPU's
// cache, is the next to be filled. Slots never move.
template <class Value>
class Table {
 public:
  struct Slot {
    void* pointer = nullptr;
    Slot* next = nullptr;
    Value value;
  };

  // The pointer must be new, and not null.
  Value& insert(void* pointer) {
    if (vacant_ == nullptr) [[unlikely]] {
      grow();
    }
    Slot* slot = std::exchange(vacant_, vacant_->next);
    slot->pointer = pointer;
    link(slot);
    return slot->value;
  }

  Value* find(const void* pointer) {
    Slot* slot = link_to(pointer);
    return slot ? &slot->value : nullptr;
  }

  // Takes a slot out of the table. It stays as it is until it is given to `vacate`.
  Slot* unlink(const void* pointer) {
    Slot*& link = link_to(pointer);
    Slot* slot = link;
    if (slot != nullptr) {
      link = slot->next;
      slot->pointer = nullptr;
    }
    return slot;
  }

  void vacate(Slot* slot) {
    slot->next = std::exchange(vacant_, slot);
  }

  void for_each(auto visit) {
    for (const Slot& slot : slots_) {
      if (slot.pointer != nullptr) {
        visit(slot.pointer, slot.value);
      }
    }
  }

 private:
  Slot*& chain_of(const void* pointer) {
    // Addresses differ in their middle bits, which this spreads to the top.
    return chains_[reinterpret_cast<uintptr_t>(pointer) * 0x9E3779B97F4A7C15 >> shift_];
  }

  Slot*& link_to(const void* pointer) {
    Slot** link = &chain_of(pointer);
    while (*link != nullptr && (*link)->pointer != pointer) {
      link = &(*link)->next;
    }
    return *link;
  }

  void link(Slot* slot) {
    slot->next = std::exchange(chain_of(slot->pointer), slot);
  }

  // Adds a slot, and keeps four chains or more for each.
  [[gnu::noinline]] void grow() {
    if (4 * (slots_.size() + 1) > chains_.size()) {
      chains_ = std::vector<Slot*>(2 * chains_.size());
      shift_ -= 1;
      for (Slot& slot : slots_) {
        if (slot.pointer != nullptr) {
          link(&slot);
        }
      }
    }
    vacate(&slots_.emplace_back());
  }

  std::vector<Slot*> chains_ = std::vector<Slot*>(1 << 10);
  unsigned shift_ = 64 - 10;
  Slot* vacant_ = nullptr;
  std::deque<Slot> slots_;
};

} // namespace pagepool
