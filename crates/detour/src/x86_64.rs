//! The machine code of a detour. Nothing here touches the process.

#![forbid(unsafe_code)]

use iced_x86::{Decoder, DecoderOptions, Encoder, FlowControl, Instruction, Mnemonic};

/// The length of `jmp rel32`, which is all that is overwritten.
pub const JUMP_BYTES: usize = 5;
/// How far a slot may be from its target. What is left of 2 GiB allows for the distance from the
/// target to its library's data.
pub const REACH_BYTES: usize = 0x7000_0000;
/// A relay takes 32 bytes. A trampoline takes at most 32: two widened branches, an instruction of
/// 15 bytes and the jump back.
pub const SLOT_BYTES: usize = 64;
/// How much of a function is searched for branches into the overwritten bytes.
pub const SCANNED_BYTES: usize = 4096;

const RELAY_BYTES: usize = 32;
const FUNCTION_ALIGNMENT: u64 = 16;
const BREAKPOINT: u8 = 0xcc;
const OUT_OF_REACH: &str = "refers to an address that its trampoline cannot reach";

/// What to write for one target.
pub struct Patch {
    /// Replaces the target's first bytes.
    pub jump: [u8; JUMP_BYTES],
    /// The relay, and then the trampoline.
    pub slot: Vec<u8>,
    pub trampoline: usize,
    /// The old and new address of each instruction that starts in the middle of the jump.
    pub relocated: Vec<(usize, usize)>,
}

impl Patch {
    /// `code` is what lies at `target`. An error completes the sentence "the function ...".
    pub fn new(code: &[u8], target: usize, hook: usize, slot: usize) -> Result<Self, &'static str> {
        let decoder = || Decoder::with_ip(64, code, target as u64, DecoderOptions::NONE);
        let prologue = prologue(decoder())?;
        if branches_into_jump(decoder()) {
            return Err("branches back into its first bytes");
        }
        // `lea r11, [trampoline]`. No function gets an argument there, or has to preserve it.
        let mut bytes = vec![0x4c, 0x8d, 0x1d, RELAY_BYTES as u8 - 7, 0, 0, 0];
        bytes.extend(absolute_jump(hook as u64));
        bytes.resize(RELAY_BYTES, BREAKPOINT);
        let mut relocated = Vec::new();
        for instruction in &prologue {
            let address = slot + bytes.len();
            if instruction.ip() != target as u64 {
                relocated.push((instruction.ip() as usize, address));
            }
            bytes.extend(relocate(*instruction, address)?);
        }
        if let Some(last) = prologue.last().filter(|last| falls_through(last)) {
            bytes.extend(near_jump(slot + bytes.len(), last.next_ip() as usize)?);
        }
        assert!(bytes.len() <= SLOT_BYTES);
        Ok(Self {
            jump: near_jump(target, slot)?,
            slot: bytes,
            trampoline: slot + RELAY_BYTES,
            relocated,
        })
    }
}

/// The instructions that the jump overwrites, without any padding after the function's end.
fn prologue(mut decoder: Decoder) -> Result<Vec<Instruction>, &'static str> {
    let jump_end = decoder.ip() + JUMP_BYTES as u64;
    let mut prologue: Vec<Instruction> = Vec::new();
    while decoder.ip() < jump_end {
        let instruction = decoder.decode();
        if let Some(last) = prologue.last().filter(|last| !falls_through(last)) {
            // A `nop` at an aligned address may be the start of the next function.
            let is_padding = matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
                && jump_end <= last.next_ip().next_multiple_of(FUNCTION_ALIGNMENT);
            if !is_padding {
                return Err("is shorter than a jump");
            }
            continue;
        }
        match instruction.flow_control() {
            // The callee may be running now, and would return into the jump. Later it would return
            // into the trampoline, which has no unwind tables.
            FlowControl::Call | FlowControl::IndirectCall => return Err("starts with a call"),
            FlowControl::Interrupt => return Err("starts with a breakpoint"),
            FlowControl::Exception => return Err("starts with an unknown instruction"),
            _ => prologue.push(instruction),
        }
    }
    Ok(prologue)
}

/// Looks at direct branches only. One to the very first byte is a tail call, and so is harmless.
fn branches_into_jump(decoder: Decoder) -> bool {
    let inside = decoder.ip() + 1..decoder.ip() + JUMP_BYTES as u64;
    let mut furthest = 0;
    for instruction in decoder {
        let destination = instruction.near_branch_target();
        if inside.contains(&destination) {
            return true;
        }
        if instruction.flow_control() == FlowControl::ConditionalBranch
            || instruction.is_jmp_short_or_near()
        {
            furthest = furthest.max(destination);
        }
        // The function ends at the first return or jump that no earlier branch passes.
        if !falls_through(&instruction) && furthest < instruction.next_ip() {
            break;
        }
    }
    false
}

fn falls_through(instruction: &Instruction) -> bool {
    !matches!(
        instruction.flow_control(),
        FlowControl::Return | FlowControl::UnconditionalBranch | FlowControl::IndirectBranch
    )
}

fn relocate(mut instruction: Instruction, address: usize) -> Result<Vec<u8>, &'static str> {
    // Another tool's relay may lie 2 GiB from the target, on the other side from ours.
    if instruction.is_jmp_short_or_near() {
        return Ok(absolute_jump(instruction.near_branch_target()));
    }
    instruction.as_near_branch();
    let mut encoder = Encoder::new(64);
    (encoder.encode(&instruction, address as u64)).map_err(|_| OUT_OF_REACH)?;
    Ok(encoder.take_buffer())
}

/// `jmp rel32`.
fn near_jump(from: usize, to: usize) -> Result<[u8; JUMP_BYTES], &'static str> {
    let distance = i32::try_from(to.wrapping_sub(from + JUMP_BYTES) as isize);
    let [a, b, c, d] = distance.map_err(|_| OUT_OF_REACH)?.to_le_bytes();
    Ok([0xe9, a, b, c, d])
}

/// `jmp [rip]`, and then the address. It changes no register.
fn absolute_jump(to: u64) -> Vec<u8> {
    [&[0xff, 0x25, 0, 0, 0, 0][..], &to.to_le_bytes()].concat()
}
