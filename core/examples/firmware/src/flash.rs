//! The board has no NOR flash, so a part of its PSRAM behaves as one. QEMU can keep that memory in a file.

use embedded_storage_async::nor_flash::{ErrorType, NorFlash, NorFlashErrorKind, ReadNorFlash};

const PSRAM: usize = 0x2100_0000;
const SIZE: usize = 2 << 20;

pub struct Flash(&'static mut [u8; SIZE]);

impl Flash {
    /// # Safety
    ///
    /// It must be called only once.
    pub unsafe fn take() -> Self {
        // SAFETY: the board has 16 MiB here, of which the linker knows nothing.
        Self(unsafe { &mut *(PSRAM as *mut [u8; SIZE]) })
    }

    fn part(&mut self, offset: u32, len: usize) -> Result<&mut [u8], NorFlashErrorKind> {
        self.0.get_mut(offset as usize..offset as usize + len).ok_or(NorFlashErrorKind::OutOfBounds)
    }
}

impl ErrorType for Flash {
    type Error = NorFlashErrorKind;
}

impl ReadNorFlash for Flash {
    const READ_SIZE: usize = 1;

    async fn read(&mut self, offset: u32, bytes: &mut [u8]) -> Result<(), Self::Error> {
        self.part(offset, bytes.len()).map(|part| bytes.copy_from_slice(part))
    }

    fn capacity(&self) -> usize {
        SIZE
    }
}

impl NorFlash for Flash {
    const WRITE_SIZE: usize = 4;
    const ERASE_SIZE: usize = 4096;

    async fn erase(&mut self, from: u32, to: u32) -> Result<(), Self::Error> {
        self.part(from, (to - from) as usize).map(|part| part.fill(0xFF))
    }

    /// As in real flash, a write can only clear bits.
    async fn write(&mut self, offset: u32, bytes: &[u8]) -> Result<(), Self::Error> {
        self.part(offset, bytes.len())
            .map(|part| part.iter_mut().zip(bytes).for_each(|(old, new)| *old &= new))
    }
}
