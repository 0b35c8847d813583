//! The fuzzer's bytes, read as choices. Past their end, every choice is the first.

pub struct Choices<'a>(&'a [u8]);

impl<'a> Choices<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn flag(&mut self) -> bool {
        self.byte() % 2 == 1
    }

    pub fn below(&mut self, count: usize) -> usize {
        let low = usize::from(self.byte());
        let high = if count > 256 { usize::from(self.byte()) } else { 0 };
        (high << 8 | low) % count.max(1)
    }

    pub fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    /// Up to `most` bytes as they are, which libFuzzer fills with what it sees compared.
    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let count = self.below(most + 1).min(self.0.len());
        self.0.split_off(..count).unwrap()
    }

    pub fn text(&mut self) -> String {
        String::from_utf8_lossy(self.bytes(24)).into()
    }
}
