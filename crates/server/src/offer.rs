//! What the server is given for each of its models.

use std::fmt;

use quantmill_engine::drawing::{MAX_TEXT_ROWS, Pipeline};
use quantmill_engine::encoder::Encoder;

use crate::Model;

/// A model that requests can choose. It need not be in memory.
pub struct Offer {
    /// Its own name, then those of its skills and adapters.
    pub names: Vec<String>,
    /// Which routes it serves.
    pub kind: Kind,
    /// The most tokens that it takes, as far as is known.
    pub context: usize,
    /// The model, if it is loaded already.
    pub resident: Option<Resident>,
    /// What loads it on demand.
    pub loader: Loader,
}

/// Loads a model, given the bytes that the others take. It gives `None` if there is no room beside them.
pub type Loader = Box<dyn FnMut(usize) -> Result<Option<Resident>, String> + Send>;

/// What a model is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Kind {
    Language,
    Embedder,
    Reranker,
    Diffusion,
}

/// A model in memory.
pub struct Resident {
    /// The model.
    pub model: Loaded,
    /// The memory that it takes.
    pub bytes: usize,
}

/// A model of any kind.
#[allow(missing_docs, reason = "the names say it")]
pub enum Loaded {
    Language(Box<Model>),
    Encoder(Encoder),
    Diffusion(Box<Pipeline>),
}

impl Loaded {
    /// The most tokens that it takes.
    pub fn context(&self) -> usize {
        match self {
            Self::Language(model) => model.engine.limits().context,
            Self::Encoder(encoder) => encoder.spec.context,
            Self::Diffusion(_) => MAX_TEXT_ROWS,
        }
    }

    /// How many requests it works on at once. An encoder's count as waiting.
    pub(crate) fn parallel(&self) -> usize {
        if let Self::Language(model) = self { model.engine.limits().sequences } else { 1 }
    }
}

/// A model that is a server's only one, and so is never unloaded.
impl From<Model> for Offer {
    fn from(model: Model) -> Self {
        let names = model.names().into_iter().map(|(name, _)| name).collect();
        let model = Loaded::Language(Box::new(model));
        let (context, resident) = (model.context(), Some(Resident { model, bytes: 0 }));
        let loader = Box::new(|_| Err("it can be loaded only once".into()));
        Self { names, kind: Kind::Language, context, resident, loader }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Language => "a language model",
            Self::Embedder => "an embedder",
            Self::Reranker => "a reranker",
            Self::Diffusion => "a diffusion model",
        })
    }
}
