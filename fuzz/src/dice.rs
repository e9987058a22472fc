/// Makes choices from the fuzzer's input, one byte each, so that a small mutation is a small change.
/// A zero, and the end of the input, give the first and tamest choice.
pub struct Dice<'a>(pub &'a [u8]);

impl<'a> Dice<'a> {
    /// Whether the input is used up.
    pub fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    /// Any byte.
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// A number below `bound`, or 0 if there is none.
    pub fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound.max(1)
    }

    /// True about once in so many times.
    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    /// One of the choices.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// One of the choices about once in so many times, and otherwise none.
    pub fn rarely<T: Copy>(&mut self, times: usize, choices: &[T]) -> Option<T> {
        self.one_in(times).then(|| self.pick(choices))
    }

    /// Overwrites one of the first 256 bytes.
    pub fn garble(&mut self, bytes: &mut [u8]) {
        if let Some(byte) = bytes.get_mut(self.below(bytes.len())) {
            *byte = self.byte();
        }
    }

    /// Up to 255 bytes of the input, as they are.
    pub fn bytes(&mut self) -> &'a [u8] {
        let len = usize::from(self.byte()).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }
}
