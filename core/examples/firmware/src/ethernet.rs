//! A polled LAN9118. It relies on QEMU's model, which needs no reset or PHY setup and is never busy.

use core::task::Context;

use embassy_net::driver::{Capabilities, Driver, HardwareAddress, LinkState, RxToken, TxToken};

use crate::board::{Register, TICK};

/// The address that QEMU gives the controller.
const ADDRESS: [u8; 6] = [0x52, 0x54, 0x00, 0x12, 0x34, 0x56];

const LONGEST_FRAME: usize = 1514;
const CRC_LEN: usize = 4;

const RX_DATA: Register = register(0x00);
const TX_DATA: Register = register(0x20);
const RX_STATUS: Register = register(0x40);
const TX_CONFIG: Register = register(0x70);
const RX_FIFO_LEVEL: Register = register(0x7C);
const MAC_COMMAND: Register = register(0xA4);
const MAC_DATA: Register = register(0xA8);

const fn register(offset: u8) -> Register {
    // SAFETY: the controller has these 256 bytes, and no DMA.
    unsafe { Register::at(0x4020_0000 + offset as usize) }
}

/// Room for the longest frame and its CRC, in the FIFOs' words.
type Words = [[u8; 4]; (LONGEST_FRAME + CRC_LEN).div_ceil(4)];

pub struct Ethernet {
    received: Words,
    outgoing: Words,
}

impl Ethernet {
    pub fn start() -> Self {
        const RECEIVE_AND_TRANSMIT: u32 = 0x0C;
        const WRITE_MAC_CONTROL: u32 = 0x8000_0001;
        const TRANSMIT_AND_IGNORE_STATUS: u32 = 0x06;
        MAC_DATA.write(RECEIVE_AND_TRANSMIT);
        MAC_COMMAND.write(WRITE_MAC_CONTROL);
        TX_CONFIG.write(TRANSMIT_AND_IGNORE_STATUS);
        Self { received: [[0; 4]; _], outgoing: [[0; 4]; _] }
    }
}

impl Driver for Ethernet {
    type RxToken<'a> = Received<'a>;
    type TxToken<'a> = Outgoing<'a>;

    fn receive(&mut self, context: &mut Context<'_>) -> Option<(Received<'_>, Outgoing<'_>)> {
        TICK.register(context.waker());
        let waiting_frames = RX_FIFO_LEVEL.read() >> 16 & 0xFF;
        if waiting_frames == 0 {
            return None;
        }
        let len = (RX_STATUS.read() >> 16 & 0x3FFF) as usize;
        for index in 0..len.div_ceil(4) {
            let word = RX_DATA.read().to_le_bytes();
            if let Some(place) = self.received.get_mut(index) {
                *place = word;
            }
        }
        // A frame that is too long is passed on as empty, which the stack ignores.
        let frame =
            self.received.as_flattened_mut().get_mut(..len.saturating_sub(CRC_LEN)).unwrap_or_default();
        Some((Received(frame), Outgoing(&mut self.outgoing)))
    }

    fn transmit(&mut self, _: &mut Context<'_>) -> Option<Outgoing<'_>> {
        Some(Outgoing(&mut self.outgoing))
    }

    fn link_state(&mut self, _: &mut Context<'_>) -> LinkState {
        LinkState::Up
    }

    fn hardware_address(&self) -> HardwareAddress {
        HardwareAddress::Ethernet(ADDRESS)
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.max_transmission_unit = LONGEST_FRAME;
        capabilities
    }
}

pub struct Received<'a>(&'a mut [u8]);

impl RxToken for Received<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

pub struct Outgoing<'a>(&'a mut Words);

impl TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        const FIRST_AND_LAST_SEGMENT: u32 = 0x3000;
        let result = fill(&mut self.0.as_flattened_mut()[..len]);
        TX_DATA.write(FIRST_AND_LAST_SEGMENT | len as u32);
        TX_DATA.write(len as u32);
        self.0[..len.div_ceil(4)].iter().for_each(|word| TX_DATA.write(u32::from_le_bytes(*word)));
        result
    }
}
