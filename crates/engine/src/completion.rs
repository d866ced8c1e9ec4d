//! Drives an engine for a single request, and streams its text.

use std::time::{Duration, Instant};

use quantmill_text::Tokenizer;
use quantmill_text::reply::{Guide, ReplyDecoder, ReplyEvent};

use crate::{
    Adaptation, DraftCounts, Engine, Error, Event, EventKind, Finish, GenerationConfig,
    PreparedPrompt, Request, RequestId, RequestKind, Result,
};

/// A prompt, and how to complete it.
pub struct CompletionRequest<'a> {
    /// The prompt. With a constraint, it needs an engine with [`crate::Head::SampleProcessed`].
    pub prompt: PreparedPrompt,
    /// How tokens are sampled.
    pub generation: GenerationConfig,
    /// The skill and the adapter to use.
    pub adaptation: Adaptation,
    /// The completion ends before the first of these strings.
    pub stop: &'a [String],
}

/// An iterator over pieces of text, which are never empty and never split a character. It must be
/// the engine's only request. Dropping it cancels the request.
pub struct Completion<'a> {
    engine: &'a mut Engine,
    tokenizer: &'a Tokenizer,
    request: RequestId,
    decoder: ReplyDecoder,
    guide: Option<Guide>,
    /// The reasoning so far, which is no part of the text.
    pub reasoning: String,
    /// Its tokens and timings so far.
    pub stats: CompletionStats,
}

/// The tokens and timings of a completion.
#[derive(Clone, Debug, Default)]
pub struct CompletionStats {
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How many of the prompt's tokens were found in the prefix cache.
    pub cached_tokens: usize,
    /// Every token that was sampled, an end token included.
    pub ids: Vec<u32>,
    /// What became of its drafts.
    pub drafts: DraftCounts,
    /// Why the completion ended, once it has.
    pub finish: Option<Finish>,
    /// The time of the steps up to the first token.
    pub prefill_time: Duration,
    /// The time of the steps after the first token.
    pub decode_time: Duration,
}

impl<'a> Completion<'a> {
    /// Submits the request. Nothing is computed until the first piece is asked for.
    pub fn new(
        engine: &'a mut Engine,
        tokenizer: &'a Tokenizer,
        request: CompletionRequest,
    ) -> Result<Self> {
        let CompletionRequest { prompt, mut generation, adaptation, stop } = request;
        let PreparedPrompt { ids, pictures, spec, mut guide } = prompt;
        generation.processing.mask = guide.as_mut().map(Guide::mask).transpose()?;
        let stats = CompletionStats { prompt_tokens: ids.len(), ..CompletionStats::default() };
        let request = Request::new(ids, RequestKind::Generate(generation), adaptation);
        let request = engine.submit(Request { pictures, ..request })?;
        let (decoder, reasoning) = (spec.decoder(stop), String::new());
        Ok(Self { engine, tokenizer, request, decoder, guide, reasoning, stats })
    }

    /// Runs one step, and returns the text that it adds, which may be empty. Unlike `next`, this
    /// returns between the chunks of a long prefill.
    pub fn step(&mut self) -> Result<String> {
        let (stats, start) = (&mut self.stats, Instant::now());
        let events = self.engine.step()?.to_vec();
        let phase =
            if stats.ids.is_empty() { &mut stats.prefill_time } else { &mut stats.decode_time };
        *phase += start.elapsed();
        let mut text = String::new();
        for event in events {
            // Accepted drafts may run past a stop string.
            if self.stats.finish.is_none() {
                text += &self.decode(event)?;
            }
        }
        Ok(text)
    }

    /// Takes one token, and returns the text that it adds.
    fn decode(&mut self, event: Event) -> Result<String> {
        let Event { kind, token, finish, failed, cached_tokens, drafts, .. } = event;
        let stats = &mut self.stats;
        if failed {
            return Err(Error::NotFinite);
        }
        (stats.cached_tokens, stats.drafts) = (cached_tokens, drafts);
        if kind != EventKind::Sampled {
            stats.finish = finish;
            return Ok(String::new());
        }
        stats.ids.push(token);

        let (mut events, mut text) = (vec![], String::new());
        self.decoder.push(self.tokenizer, token, finish, &mut events);
        for event in events {
            match event {
                ReplyEvent::Content(piece) => text += &piece,
                ReplyEvent::Reasoning(piece) => self.reasoning += &piece,
                ReplyEvent::End(finish) => stats.finish = Some(finish),
                // A prompt without tools gives no calls.
                _ => {}
            }
        }
        let scheduler = self.engine.scheduler();
        if stats.finish.is_some() {
            scheduler.cancel(self.request);
        } else if let Some(guide) = &mut self.guide {
            let masks = event.advance(guide).inspect_err(|_| scheduler.cancel(self.request))?;
            masks.into_iter().for_each(|masks| scheduler.guide(self.request, masks));
        }
        Ok(text)
    }
}

impl Iterator for Completion<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.engine.scheduler().is_idle() {
            match self.step() {
                Ok(text) if text.is_empty() => {}
                piece => return Some(piece),
            }
        }
        None
    }
}

impl Drop for Completion<'_> {
    fn drop(&mut self) {
        self.engine.scheduler().cancel(self.request);
    }
}
