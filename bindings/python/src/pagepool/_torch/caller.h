// The line of Python that asks for a tensor, as the label of its buffer.

#pragma once

#include <c10/util/ScopeExit.h>

#include <memory>
#include <string>

// From Python's stable interface, whose header may not be installed. None of these runs bytecode,
// which would run signal handlers and lose what they raise.
extern "C" {
int Py_IsInitialized();
void* PyGILState_GetThisThreadState();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyThreadState_GetFrame(void*);
void* PyFrame_GetBack(void*);
void* PyFrame_GetCode(void*);
int PyFrame_GetLineNumber(void*);
void* PyObject_GetAttrString(void*, const char*);
void* PyUnicode_EncodeFSDefault(void*);
char* PyBytes_AsString(void*);
void PyErr_Clear();
void Py_DecRef(void*);
}

namespace pagepool {

// Frames in this folder are passed over. It is set at the installation.
inline std::string& torch_folder = *new std::string;

[[gnu::cold]] inline std::string python_caller() {
  using Object = std::unique_ptr<void, decltype(&Py_DecRef)>;
  const auto own = [](void* object) { return Object(object, &Py_DecRef); };
  if (void* thread = Py_IsInitialized() ? PyGILState_GetThisThreadState() : nullptr) {
    const int state = PyGILState_Ensure();
    const auto release = c10::make_scope_exit([&] { PyGILState_Release(state); });
    for (auto frame = own(PyThreadState_GetFrame(thread)); frame;
         frame = own(PyFrame_GetBack(frame.get()))) {
      const auto name =
          own(PyObject_GetAttrString(own(PyFrame_GetCode(frame.get())).get(), "co_filename"));
      const auto bytes = own(name ? PyUnicode_EncodeFSDefault(name.get()) : nullptr);
      if (!bytes) {
        PyErr_Clear();
        continue;
      }
      if (std::string file = PyBytes_AsString(bytes.get()); !file.starts_with(torch_folder)) {
        return file + ":" + std::to_string(PyFrame_GetLineNumber(frame.get()));
      }
    }
  }
  return "PyTorch's own threads, as for a backward pass";
}

} // namespace pagepool
