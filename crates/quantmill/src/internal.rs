//! What the command line uses beyond the public API: its benchmarks, checks and server work below
//! a [`crate::Model`]. Nothing here is promised.

pub use {
    quantmill_engine as engine, quantmill_files as files, quantmill_graph as graph,
    quantmill_models as models, quantmill_pictures as pictures, quantmill_placement as placement,
    quantmill_quant as quant, quantmill_text as text,
};

pub use crate::model::{AnswerStats, EngineThread};
