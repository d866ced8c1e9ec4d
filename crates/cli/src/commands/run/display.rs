//! Shows a reply as it is written, and then its figures.

use std::io;
use std::time::Duration;

use quantmill::{Answer, AnswerStats, Finish};
use serde_json::json;

use crate::output::{Output, note};

/// The content goes to stdout, and the reasoning to stderr.
pub struct ReplyDisplay {
    output: Output,
    /// How many bytes of the content and of the reasoning have been shown.
    content_shown: usize,
    reasoning_shown: usize,
    /// Whether the last thing shown was reasoning.
    is_reasoning: bool,
}

impl ReplyDisplay {
    pub fn new(output: Output) -> Self {
        let (content_shown, reasoning_shown, is_reasoning) = Default::default();
        Self { output, content_shown, reasoning_shown, is_reasoning }
    }

    /// Shows what the answer has gained.
    pub fn update(&mut self, answer: &Answer) -> io::Result<()> {
        let new_reasoning = unshown(answer.reasoning(), &mut self.reasoning_shown);
        self.output.aside(new_reasoning);
        self.is_reasoning |= !new_reasoning.is_empty();
        let piece = unshown(answer.text(), &mut self.content_shown);
        if !piece.is_empty() {
            self.end_reasoning();
        }
        self.output.piece(piece)
    }

    /// Shows what was held back, the result under `--json`, and the speeds.
    pub fn finish(&mut self, answer: &Answer, seed: u64) -> io::Result<()> {
        self.end_reasoning();
        self.output.piece(&answer.text()[self.content_shown..])?;
        let [prompt_rate, rate] = rates(answer);
        let finish_reason = match answer.finish() {
            Some(finish) if finish.is_cut_short() => "length",
            Some(_) => "stop",
            None => "interrupted",
        };
        let json = json!({
            "text": answer.text(),
            "reasoning": answer.reasoning(),
            "ids": answer.ids(),
            "finish_reason": finish_reason,
            "seed": seed,
            "prompt_tokens": answer.prompt_tokens(),
            "cached_tokens": answer.cached_tokens(),
            "drafted": answer.stats().drafted,
            "accepted": answer.stats().accepted,
            "prompt_tokens_per_s": prompt_rate,
            "tokens_per_s": rate,
        });
        self.output.result("", json)?;
        summarise(answer);
        Ok(())
    }

    fn end_reasoning(&mut self) {
        if std::mem::take(&mut self.is_reasoning) {
            self.output.aside("\n\n");
        }
    }
}

/// What follows the bytes that were `shown`, which then counts as shown. A trailing `\r` is held back,
/// since it is escaped unless `\n` follows.
fn unshown<'a>(text: &'a str, shown: &mut usize) -> &'a str {
    let settled = text.strip_suffix('\r').unwrap_or(text).len();
    &text[std::mem::replace(shown, settled)..settled]
}

/// The prefill and decode rates, in tokens per second. The first token belongs to the prefill.
fn rates(answer: &Answer) -> [Option<f64>; 2] {
    let read = (answer.prompt_tokens() - answer.cached_tokens(), answer.stats().prefill_time);
    let written = (answer.ids().len().saturating_sub(1), answer.stats().decode_time);
    // If there is no token, Ctrl-C came before the prefill had finished.
    let rate = |(tokens, time): (usize, Duration)| {
        (tokens > 0 && !answer.ids().is_empty()).then(|| tokens as f64 / time.as_secs_f64())
    };
    [read, written].map(rate)
}

fn summarise(answer: &Answer) {
    let (read, written) = (answer.prompt_tokens(), answer.ids().len());
    if answer.finish() == Some(Finish::ContextFull) {
        note("the answer was cut short because the context is full; --ctx sets its size");
    }
    let cached = match answer.cached_tokens() {
        0 => String::new(),
        reused => format!(" ({reused} cached)"),
    };
    let drafts = match answer.stats() {
        AnswerStats { drafted: 0, .. } => String::new(),
        AnswerStats { drafted, accepted, .. } => {
            format!(" ({accepted} of {drafted} drafts accepted)")
        }
    };
    let [reading, writing] = rates(answer)
        .map(|rate| rate.map(|rate| format!(" at {rate:.1} tok/s")).unwrap_or_default());
    note(format_args!(
        "prompt: {read} tokens{cached}{reading}; answer: {written} tokens{drafts}{writing}"
    ));
}
