//! Python's pickle format, protocols 2 to 5, as far as it describes plain data. The opcodes that
//! name or call code are refused. `pickletools` in Python's library documents them all.

use std::io::{self, BufReader, Read};

use super::tree::{Tree, Value};
use super::words::LONGEST;
use crate::trace::read::room::{MakeRoom, try_push};

pub(super) fn read(input: impl Read, tree: &mut Tree) -> Result<Value, String> {
    let mut reader = Unpickler {
        input: BufReader::with_capacity(1 << 16, input),
        position: 0,
        tree,
        stack: Vec::new(),
        tallest: 0,
        marks: Vec::new(),
        memo: Vec::new(),
    };
    loop {
        let position = reader.position;
        match reader.step() {
            Ok(None) => {}
            Ok(Some(root)) => return reader.finish().map(|()| root),
            Err(problem) => return Err(format!("byte {position} of the pickle: {problem}")),
        }
    }
}

struct Unpickler<'a, R> {
    input: BufReader<R>,
    position: u64,
    tree: &'a mut Tree,
    stack: Vec<Value>,
    /// The most that the stack has held.
    tallest: usize,
    /// Where on the stack each open run of items starts.
    marks: Vec<usize>,
    memo: Vec<Value>,
}

impl<R: Read> Unpickler<'_, R> {
    /// Runs one opcode. The last one, STOP, gives the value of the whole pickle.
    fn step(&mut self) -> Result<Option<Value>, String> {
        let [opcode] = self.bytes()?;
        match opcode {
            b'.' => return self.pop().map(Some), // STOP
            0x80 => _ = self.unsigned::<1>()?,   // PROTO
            0x95 => _ = self.unsigned::<8>()?,   // FRAME, only a hint for buffering
            b'(' => self.mark()?,                // MARK
            b'0' => _ = self.pop()?,             // POP
            b'1' => self.marked().map(|start| self.stack.truncate(start))?, // POP_MARK

            0x94 => self.remember(self.memo.len() as u64)?, // MEMOIZE
            b'q' => self.unsigned::<1>().and_then(|index| self.remember(index))?, // BINPUT
            b'r' => self.unsigned::<4>().and_then(|index| self.remember(index))?, // LONG_BINPUT

            b'a' => self.last(1).and_then(|start| self.append(start))?, // APPEND
            b'e' | 0x90 => self.marked().and_then(|start| self.append(start))?, // APPENDS, ADDITEMS
            b's' => self.last(2).and_then(|start| self.set(start))?,    // SETITEM
            b'u' => self.marked().and_then(|start| self.set(start))?,   // SETITEMS

            _ => self.value(opcode).and_then(|value| self.push(value))?,
        }
        Ok(None)
    }

    /// Follows an opcode that makes a value.
    fn value(&mut self, opcode: u8) -> Result<Value, String> {
        match opcode {
            b'h' => self.unsigned::<1>().and_then(|index| self.recall(index)), // BINGET
            b'j' => self.unsigned::<4>().and_then(|index| self.recall(index)), // LONG_BINGET

            b'N' | 0x88 | 0x89 => Ok(Value::Other), // NONE, NEWTRUE, NEWFALSE
            b'G' => self.skip(8).map(|()| Value::Other), // BINFLOAT
            b'K' => self.unsigned::<1>().map(Value::Number), // BININT1
            b'M' => self.unsigned::<2>().map(Value::Number), // BININT2
            b'J' => self.signed(4),                 // BININT
            0x8a => self.unsigned::<1>().and_then(|length| self.signed(length)), // LONG1
            0x8b => self.unsigned::<4>().and_then(|length| self.signed(length)), // LONG4

            // Strings and bytes, by the size of their length.
            0x8c | b'U' | b'C' => self.text::<1>(),
            b'X' | b'T' | b'B' => self.text::<4>(),
            0x8d | 0x8e | 0x96 => self.text::<8>(),

            b'}' => self.tree.new_dict(),               // EMPTY_DICT
            b']' | b')' | 0x8f => self.tree.new_list(), // EMPTY_LIST, EMPTY_TUPLE, EMPTY_SET
            // TUPLE1 to TUPLE3
            0x85..=0x87 => self.last((opcode - 0x84).into()).and_then(|start| self.tuple(start)),
            // TUPLE, LIST, FROZENSET
            b't' | b'l' | 0x91 => self.marked().and_then(|start| self.tuple(start)),

            // GLOBAL, STACK_GLOBAL, REDUCE, BUILD, INST, OBJ, NEWOBJ(_EX), EXT*, (BIN)PERSID
            b'c' | 0x93 | b'R' | b'b' | b'i' | b'o' | 0x81 | 0x92 | 0x82..=0x84 | b'P' | b'Q' => {
                Err("it names Python code, which is never run; a snapshot is plain data, \
                     as torch.cuda.memory._dump_snapshot writes it"
                    .into())
            }
            _ => Err(format!("unknown opcode {opcode:#04x}; the file is damaged")),
        }
    }

    /// Reads past the end, since that is when gzip checks its sum.
    fn finish(&mut self) -> Result<(), String> {
        match io::copy(&mut self.input, &mut io::sink()).map_err(unreadable)? {
            // Allow a trailing line end. A second snapshot would be longer, even an empty one.
            0..=2 => Ok(()),
            more => Err(format!("{more} bytes follow the pickle; a file must hold one snapshot")),
        }
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], String> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), String> {
        self.position += bytes.len() as u64;
        self.input.read_exact(bytes).map_err(unreadable)
    }

    /// Skips bytes in small steps. The length comes from the file, so no buffer is sized by it.
    fn skip(&mut self, mut length: u64) -> Result<(), String> {
        while length > 0 {
            let part = length.min(256);
            self.fill(&mut [0; 256][..part as usize])?;
            length -= part;
        }
        Ok(())
    }

    fn unsigned<const N: usize>(&mut self) -> Result<u64, String> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(&self.bytes::<N>()?);
        Ok(u64::from_le_bytes(bytes))
    }

    fn signed(&mut self, length: u64) -> Result<Value, String> {
        let mut bytes = [0; 16];
        let Some(used) = bytes.get_mut(..length as usize) else {
            return self.skip(length).map(|()| Value::Other);
        };
        self.fill(used)?;
        let negative = used.last().is_some_and(|byte| *byte >= 0x80);
        let number = u64::try_from(u128::from_le_bytes(bytes)).ok().filter(|_| !negative);
        Ok(number.map_or(Value::Other, Value::Number))
    }

    fn text<const N: usize>(&mut self) -> Result<Value, String> {
        let length = self.unsigned::<N>()?;
        let start = &mut [0; LONGEST][..length.min(LONGEST as u64) as usize];
        self.fill(start)?;
        self.skip(length - start.len() as u64)?;
        Ok(Value::text(start))
    }

    fn push(&mut self, value: Value) -> Result<(), String> {
        if self.stack.len() == self.tallest {
            self.tree.hold(1)?;
            self.tallest += 1;
        }
        try_push(&mut self.stack, value)
    }

    fn pop(&mut self) -> Result<Value, String> {
        self.last(1).map(|last| self.stack.remove(last))
    }

    fn mark(&mut self) -> Result<(), String> {
        self.marks.push(self.stack.len());
        self.tree.check_depth(self.marks.len())
    }

    /// Where the last `count` items start. They may not reach below a mark, so marks stay valid.
    fn last(&self, count: usize) -> Result<usize, String> {
        let floor = self.marks.last().copied().unwrap_or(0);
        self.stack.len().checked_sub(count).filter(|start| *start >= floor).ok_or_else(lacking)
    }

    /// Where the items since the last mark start.
    fn marked(&mut self) -> Result<usize, String> {
        self.marks.pop().ok_or_else(lacking)
    }

    /// The container that the items from `start` go into.
    fn below(&self, start: usize) -> Result<Value, String> {
        self.stack[..start].last().copied().ok_or_else(lacking)
    }

    fn append(&mut self, start: usize) -> Result<(), String> {
        let list = self.below(start)?;
        self.stack.drain(start..).try_for_each(|item| self.tree.append(list, item))
    }

    fn tuple(&mut self, start: usize) -> Result<Value, String> {
        let list = self.tree.new_list()?;
        self.stack.drain(start..).try_for_each(|item| self.tree.append(list, item))?;
        Ok(list)
    }

    fn set(&mut self, start: usize) -> Result<(), String> {
        let dict = self.below(start)?;
        let (pairs, []) = self.stack[start..].as_chunks() else { return Err(lacking()) };
        pairs.iter().try_for_each(|[key, value]| self.tree.set(dict, *key, *value))?;
        self.stack.truncate(start);
        Ok(())
    }

    fn remember(&mut self, index: u64) -> Result<(), String> {
        let value = self.stack[self.last(1)?];
        // Picklers number the memo from 0 up, so a valid index is at most the bytes read so far.
        if index > self.position {
            return Err(format!("memo number {index} is out of sequence; the file is damaged"));
        }
        let index = index as usize;
        if index >= self.memo.len() {
            let more = index + 1 - self.memo.len();
            self.tree.hold(more)?;
            self.memo.make_room(more)?;
            self.memo.resize(index + 1, Value::Other);
        }
        self.memo[index] = value;
        Ok(())
    }

    fn recall(&self, index: u64) -> Result<Value, String> {
        let value = self.memo.get(index as usize).copied();
        value.ok_or_else(|| format!("memo number {index} is not set; the file is damaged"))
    }
}

fn lacking() -> String {
    "an opcode lacks its values; the file is damaged".into()
}

fn unreadable(error: io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "the file is cut short".into(),
        _ => format!("cannot read on: {error}"),
    }
}
