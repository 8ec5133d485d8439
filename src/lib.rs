//! convoke
