//! How a matvec shares the SMs with the launches before and after it.
//!
//! A matvec has one block for each SM. It should start while the launch before it is still running,
//! and load its first weights meanwhile. But blocks that start early go wherever there is room, and two
//! on one SM would finish long after the rest. So consecutive matvecs take turns: one claims more than
//! half of an SM's shared memory, and the next more than half of its registers. Two blocks of one launch
//! then never fit on an SM, but one of each does.

use crate::hardware::Hardware;
use crate::kernel::Kernel;

const SM_REGISTERS: usize = 65_536;
/// A thread's registers come in multiples of this.
const REGISTER_STEP: usize = 8;

/// The registers with which a block of this many threads has just over half of an SM's.
fn over_half(threads: usize) -> usize {
    (SM_REGISTERS / 2 / threads + 1).next_multiple_of(REGISTER_STEP)
}

/// The most registers that a thread can have beside such a block.
pub fn registers_beside(threads: usize) -> usize {
    (SM_REGISTERS / threads - over_half(threads)) / REGISTER_STEP * REGISTER_STEP
}

/// What a block needs.
#[derive(Clone, Copy)]
pub struct Needs {
    pub threads: usize,
    pub shared_bytes: usize,
    /// Whether [`registers_beside`] are enough for it, on a card that lets it claim more.
    pub takes_turns: bool,
    /// Whether it runs for so long that it should have an SM to itself in any case.
    pub is_long: bool,
}

/// What a block gets.
#[derive(Clone, Copy)]
pub struct Residency {
    pub shared_bytes: usize,
    /// The most for each thread, or 0 for no limit.
    registers: usize,
    claims_registers: bool,
    /// Whether it can start before the previous launch has ended.
    pub starts_early: bool,
}

impl Residency {
    /// `previous` is the shared memory of a block of the launch before.
    pub fn after(previous: usize, hardware: Hardware, needs: Needs) -> Self {
        let Needs { threads, shared_bytes, takes_turns, is_long } = needs;
        let fits = |bytes| hardware.overlap && hardware.fits_both([previous, bytes]);
        let claims_registers =
            takes_turns && previous >= hardware.unshared_bytes() && fits(shared_bytes);
        let claims_memory = hardware.overlap && !claims_registers && (takes_turns || is_long);
        let shared_bytes =
            shared_bytes.max(if claims_memory { hardware.unshared_bytes() } else { 0 });
        let registers = match (claims_registers, takes_turns) {
            (true, _) => over_half(threads),
            (_, true) => registers_beside(threads),
            _ => 0,
        };
        Self { shared_bytes, registers, claims_registers, starts_early: fits(shared_bytes) }
    }

    pub fn describe_to(self, kernel: Kernel) -> Kernel {
        kernel.define("REGISTERS", self.registers).define("CLAIMS_REGISTERS", self.claims_registers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbouring_matvecs_share_an_sm_but_blocks_of_one_do_not() {
        let hardware = Hardware::new(90, 132, 227 << 10);
        for threads in [256, 384] {
            let fit = |a: Residency, b: Residency| {
                hardware.fits_both([a.shared_bytes, b.shared_bytes])
                    && threads * (a.registers + b.registers) <= SM_REGISTERS
            };
            let needs = Needs { threads, shared_bytes: 70 << 10, takes_turns: true, is_long: true };
            let mut previous = Residency::after(0, hardware, needs);
            for _ in 0..3 {
                let next = Residency::after(previous.shared_bytes, hardware, needs);
                assert!(next.starts_early && fit(previous, next) && !fit(next, next));
                previous = next;
            }
        }
    }
}
