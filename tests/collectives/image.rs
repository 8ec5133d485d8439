//! One rank's memory for a batch of calls: where the buffers lie, and all bytes before and after.
//!
//! Whatever is not an output must stay as it was: inputs, and the guard bytes around every buffer.

use std::ops::Range;
use std::ptr;

use convoke::{Request, Scalar};

use crate::call::{Call, Factor, Kind};
use crate::random::Random;

const GUARD: u8 = 0xa5;
const GUARD_BYTES: usize = 64;

pub struct Image {
    rank: usize,
    calls: Vec<Placed>,
    len: usize,
}

struct Placed {
    call: Call,
    input: Range<usize>,
    output: Range<usize>,
    bias: Range<usize>,
    scalar: Range<usize>,
    /// Where the next call's guard starts.
    end: usize,
}

impl Image {
    pub fn new<'a>(calls: impl IntoIterator<Item = &'a Call>, rank: usize) -> Self {
        let mut end = 0;
        let calls = calls.into_iter().map(|&call| Placed::new(call, rank, &mut end)).collect();
        Self { rank, calls, len: (end + GUARD_BYTES).next_power_of_two().max(64 << 10) }
    }

    /// A power of two.
    pub fn len(&self) -> usize {
        self.len
    }

    /// What this rank asks for in call `index`, when the image lies at `base`.
    pub fn requests(&self, index: usize, base: *mut u8) -> Vec<Request> {
        let Placed { call, input, output, bias, scalar, .. } = &self.calls[index];
        let at = |range: &Range<usize>| match range.is_empty() && !call.in_place {
            true => ptr::null_mut(),
            false => base.wrapping_add(range.start),
        };
        let (input, output, Call { count, data_type, op, root, .. }) = (at(input), at(output), *call);
        let request = match call.kind {
            Kind::AllReduce => Request::all_reduce(input, output, count, data_type, op),
            Kind::AllGather => Request::all_gather(input, output, count, data_type),
            Kind::ReduceScatter => Request::reduce_scatter(input, output, count, data_type, op),
            Kind::Broadcast => Request::broadcast(input, output, count, data_type, root),
            Kind::Reduce => Request::reduce(input, output, count, data_type, op, root),
            Kind::AllToAll => Request::all_to_all(input, output, count, data_type),
            Kind::Gather => Request::gather(input, output, count, data_type, root),
            Kind::Scatter => Request::scatter(input, output, count, data_type, root),
            Kind::Barrier => Request::barrier(),
            Kind::Transfer { from, to } => {
                let send = (self.rank == from).then(|| Request::send(input, count, data_type, to));
                let receive = (self.rank == to).then(|| Request::receive(output, count, data_type, from));
                return send.into_iter().chain(receive).collect();
            }
        };
        let request = match call.factor {
            Some(Factor::Value) => {
                request.premultiplied(Scalar::Value(call.scalar(0, self.rank).to_le_bytes()))
            }
            Some(Factor::Address) => request.premultiplied(Scalar::At(at(scalar))),
            None => request,
        };
        vec![if call.biased { request.biased(at(bias)) } else { request }]
    }

    /// The bytes before the calls.
    pub fn before(&self, replay: usize) -> Vec<u8> {
        let mut bytes = vec![GUARD; self.len];
        for Placed { call, input, bias, scalar, .. } in &self.calls {
            fill(call, &mut bytes[input.clone()], |block| call.input(replay, self.rank, block));
            fill(call, &mut bytes[bias.clone()], |_| call.bias(replay, self.rank));
            bytes[scalar.clone()]
                .copy_from_slice(&call.scalar(replay, self.rank).to_le_bytes()[..scalar.len()]);
        }
        bytes
    }

    /// Fails unless the calls have turned `before` into `after`.
    pub fn check(&self, replay: usize, before: Vec<u8>, after: &[u8]) {
        let mut wanted = before;
        for Placed { call, output, .. } in &self.calls {
            fill(call, &mut wanted[output.clone()], |block| call.output(replay, self.rank, block));
        }
        if wanted == after {
            return;
        }
        let at = wanted.iter().zip(after).position(|(wanted, got)| wanted != got).unwrap();
        let index = self.calls.iter().position(|placed| at < placed.end).unwrap_or(self.calls.len() - 1);
        let Placed { call, input, output, .. } = &self.calls[index];
        let size = call.data_type.size();
        let place = match output.contains(&at) {
            true => format!("element {} of the output", (at - output.start) / size),
            false => format!("byte {at}, outside the output"),
        };
        let shown = at / size * size..(at / size * size + 16).min(self.len);
        panic!(
            "rank {} is wrong at {place} of call {index}, in replay {replay}\n{call:?}\n\
             input {input:?}, output {output:?}\nwanted {:02x?}\n   got {:02x?}",
            self.rank,
            &wanted[shown.clone()],
            &after[shown]
        );
    }
}

impl Placed {
    fn new(call: Call, rank: usize, end: &mut usize) -> Self {
        let (size, mut random) = (call.data_type.size(), Random::new((call.seed, rank, "skew")));
        let mut take = |len| {
            let skew = if call.skewed { size * random.below(16) } else { 0 };
            let start = (*end + GUARD_BYTES).next_multiple_of(16) + skew;
            *end = start + len;
            start..*end
        };
        let (inputs, outputs) = call.blocks(rank);
        // Ranks need not agree on being in place.
        let (input, output) =
            if call.in_place && !(call.kind == Kind::AllToAll && Random::new((call.seed, rank)).one_in(4)) {
                let (whole, is_divided) = (take(inputs.max(outputs) * call.bytes()), inputs.max(outputs) > 1);
                let part = |blocks| {
                    let start = whole.start + if is_divided && blocks == 1 { rank * call.bytes() } else { 0 };
                    start..start + blocks * call.bytes()
                };
                (part(inputs), part(outputs))
            } else {
                (take(inputs * call.bytes()), take(outputs * call.bytes()))
            };
        let bias = take(if call.biased { call.bytes() } else { 0 });
        let scalar = take(if call.factor == Some(Factor::Address) { size } else { 0 });
        Self { call, input, output, bias, scalar, end: *end }
    }
}

/// Repeats each block's pattern over it.
fn fill(call: &Call, buffer: &mut [u8], pattern: impl Fn(usize) -> Vec<u64>) {
    for (index, block) in buffer.chunks_mut(call.bytes().max(1)).enumerate() {
        let (size, mut filled) = (call.data_type.size(), 0);
        for element in pattern(index) {
            block[filled..filled + size].copy_from_slice(&element.to_le_bytes()[..size]);
            filled += size;
        }
        while filled < block.len() {
            let more = filled.min(block.len() - filled);
            block.copy_within(..more, filled);
            filled += more;
        }
    }
}
