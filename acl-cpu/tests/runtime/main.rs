//! The runtime's behaviour, and every hazard that it catches, through the raw ABI.

#[macro_use]
mod card;

mod collectives;
mod contexts;
mod dry_run;
mod events;
mod faults;
mod graphs;
mod memory;
mod operators;
mod process;
mod streams;
