//! A simulated NOR flash. It panics if a word is written twice, or after an erase that did not finish.

use std::cell::{RefCell, RefMut};
use std::future::pending;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use embedded_storage_async::nor_flash::{ErrorType, NorFlash, NorFlashErrorKind, ReadNorFlash};

pub const SECTOR: usize = 512;

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Erased,
    Written,
    /// The power failed while it was written or erased.
    Torn,
}

#[derive(Clone)]
pub struct State {
    pub bytes: Vec<u8>,
    cells: Vec<Cell>,
    pub erases: Vec<u32>,
    /// The number of writes and erases so far.
    pub operations: u64,
    /// The operation during which the power fails.
    pub cut_at: Option<u64>,
    /// Operations that do a part or all of their work, and report an error.
    pub failing: std::ops::Range<u64>,
    /// Sectors that take writes without an error, and do not hold them.
    pub worn: std::ops::Range<usize>,
    pub bytes_read: usize,
    /// Whether reading a torn word is an error, as it is with error correction.
    pub has_ecc: bool,
    /// The number of reads that are yet to fail.
    pub failing_reads: u32,
    is_off: bool,
    random: fastrand::Rng,
}

/// A flash with words of `WORD` bytes. Its clones are the same chip.
#[derive(Clone)]
pub struct Chip<const WORD: usize>(Rc<RefCell<State>>);

impl<const WORD: usize> Chip<WORD> {
    /// A chip that is full of random bytes.
    pub fn new(sectors: usize, seed: u64) -> Self {
        let (mut bytes, mut random) = (vec![0; sectors * SECTOR], fastrand::Rng::with_seed(seed));
        random.fill(&mut bytes);
        Self(Rc::new(RefCell::new(State {
            cells: vec![Cell::Written; bytes.len()],
            bytes,
            erases: vec![0; sectors],
            operations: 0,
            cut_at: None,
            failing: 0..0,
            worn: 0..0,
            bytes_read: 0,
            has_ecc: WORD == 16,
            failing_reads: 0,
            is_off: false,
            random,
        })))
    }

    pub fn state(&self) -> RefMut<'_, State> {
        self.0.borrow_mut()
    }

    /// Another chip with the same contents.
    pub fn copy(&self) -> Self {
        Self(Rc::new(RefCell::new(self.state().clone())))
    }

    /// Runs a future to its end, or until the power fails. The power then comes back.
    pub fn run<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        let mut future = pin!(future);
        loop {
            match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(outcome) => return Some(outcome),
                Poll::Pending if std::mem::take(&mut self.state().is_off) => return None,
                Poll::Pending => {}
            }
        }
    }

    /// Brings the bytes at an offset to their `goal`, or only some of their bits if the operation is cut or fails.
    async fn operate(&self, offset: usize, goal: &[u8], done: Cell) -> Result<(), NorFlashErrorKind> {
        let (is_cut, fails) = {
            let state = &mut *self.state();
            let (is_cut, fails) =
                (state.cut_at == Some(state.operations), state.failing.contains(&state.operations));
            state.operations += 1;
            // The whole words that were reached, and then whether one more is torn, or all the rest.
            let words = goal.len() / WORD;
            let whole = WORD * [0, words - 1, words, state.random.usize(..words)][state.random.usize(..4)];
            let torn = [0, WORD, goal.len()][state.random.usize(..3)];
            for (at, goal) in goal.iter().enumerate() {
                let (byte, cell) = (&mut state.bytes[offset + at], &mut state.cells[offset + at]);
                if !(is_cut || fails) || at < whole {
                    (*byte, *cell) = (*goal, done);
                } else {
                    *byte ^= (*byte ^ goal) & if at < whole + torn { state.random.u8(..) } else { 0 };
                    *cell = Cell::Torn;
                }
            }
            if (is_cut || fails) && done == Cell::Erased {
                state.cells[offset..][..goal.len()].fill(Cell::Torn);
            }
            state.is_off = is_cut;
            (is_cut, fails)
        };
        match (is_cut, fails) {
            (true, _) => pending().await,
            (_, true) => Err(NorFlashErrorKind::Other),
            _ => Ok(()),
        }
    }
}

impl<const WORD: usize> ErrorType for Chip<WORD> {
    type Error = NorFlashErrorKind;
}

impl<const WORD: usize> ReadNorFlash for Chip<WORD> {
    const READ_SIZE: usize = if WORD == 4 { 4 } else { 1 };

    async fn read(&mut self, offset: u32, bytes: &mut [u8]) -> Result<(), Self::Error> {
        let (mut state, range) = (self.state(), offset as usize..offset as usize + bytes.len());
        assert!(range.start.is_multiple_of(Self::READ_SIZE) && bytes.len().is_multiple_of(Self::READ_SIZE));
        if state.failing_reads > 0 || (state.has_ecc && state.cells[range.clone()].contains(&Cell::Torn)) {
            state.failing_reads = state.failing_reads.saturating_sub(1);
            return Err(NorFlashErrorKind::Other);
        }
        state.bytes_read += bytes.len();
        bytes.copy_from_slice(&state.bytes[range]);
        Ok(())
    }

    fn capacity(&self) -> usize {
        self.state().bytes.len()
    }
}

impl<const WORD: usize> NorFlash for Chip<WORD> {
    const WRITE_SIZE: usize = WORD;
    const ERASE_SIZE: usize = SECTOR;

    async fn erase(&mut self, from: u32, to: u32) -> Result<(), Self::Error> {
        let (from, to) = (from as usize, to as usize);
        assert!(from.is_multiple_of(SECTOR) && to == from + SECTOR);
        self.state().erases[from / SECTOR] += 1;
        self.operate(from, &[0xFF; SECTOR], Cell::Erased).await
    }

    async fn write(&mut self, offset: u32, bytes: &[u8]) -> Result<(), Self::Error> {
        let offset = offset as usize;
        assert!(offset.is_multiple_of(WORD) && bytes.len().is_multiple_of(WORD));
        let is_erased = self.state().cells[offset..][..bytes.len()].iter().all(|cell| *cell == Cell::Erased);
        assert!(is_erased, "a write at {offset} is not to erased words");
        let is_worn = self.state().worn.contains(&(offset / SECTOR));
        let bytes = Vec::from_iter(bytes.iter().map(|byte| byte | u8::from(is_worn)));
        self.operate(offset, &bytes, Cell::Written).await
    }
}
