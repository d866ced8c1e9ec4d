//! A request in terms that no protocol owns. Each parser in [`crate::api`] makes one.

use std::collections::BTreeMap;

use quantmill_engine::{CacheScope, SamplingOptions};
use quantmill_text::{Chat, Infill, ReplyOptions};

/// The most choices in one request: its prompts times `n`.
pub const MAX_CHOICES: usize = 128;

pub struct Request {
    /// The name of the base model, a skill or an adapter.
    pub model: Option<String>,
    /// The client's scope, narrowed to one of its own users if the request names one.
    pub scope: CacheScope,
    pub input: Input,
    /// The file of each picture of a chat, in base64.
    pub pictures: Vec<String>,
    pub reply: ReplyOptions,
    /// Only what the request itself has chosen.
    pub sampling: SamplingOptions,
    pub seed: Option<u64>,
    pub biases: BTreeMap<u32, f32>,
    pub min_tokens: usize,
    pub max_tokens: usize,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    /// The number of choices for each prompt.
    pub n: usize,
    /// How many of the likeliest tokens go with each log-probability, if those are wanted.
    pub logprobs: Option<usize>,
    /// Whether each choice starts with its prompt.
    pub echo: bool,
    pub stream: bool,
}

pub enum Input {
    /// Messages and tools, in the shapes of Chat Completions.
    Chat(Chat),
    /// Raw prompts, and whether they get the BOS token that the model wants.
    Texts { texts: Vec<String>, add_bos: bool },
    /// Raw prompts that the client has tokenised.
    Ids(Vec<Vec<u32>>),
    /// Gaps to fill in the middle.
    Infills(Vec<Infill>),
}
