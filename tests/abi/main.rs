//! The C ABI as C programs see it: the functions, the headers, the log, and the ways to put it under a program.

#[path = "../support/mod.rs"]
mod support;

mod client;
mod headers;
mod shim;
