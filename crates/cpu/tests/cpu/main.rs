//! The CPU back end against the oracle, and against its own promises.

mod conformance;
