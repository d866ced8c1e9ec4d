//! From a chat in OpenAI's shape to its prompt, and the spec of its reply.

use serde_json::{Value, json};

use super::history::{self, REASONING, text};
use super::long_integers::LongIntegers;
use super::stand_ins::StandIns;
use super::{PictureText, Tool, pictures, repair};
use crate::reply::spec::Start;
use crate::reply::{ChatFormat, MarkerTokens};
use crate::tokenizer::Rendering;
use crate::{
    Chat, Error, Prompt, ReplyOptions, ReplySpec, Result, Template, Tokenizer, ToolChoice,
};

/// The values of `reasoning_effort` that clients send, from least to most.
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

impl Tokenizer {
    /// The prompt for any chat that OpenAI's API allows, and the spec of its reply. Where the
    /// template would refuse a part of the chat or drop it, that part is rewritten first.
    pub fn prepare_chat(
        &self,
        template: &Template,
        chat: &Chat,
        options: &ReplyOptions,
    ) -> Result<(Prompt, ReplySpec)> {
        self.prepare_chat_with(template, chat, &[], options)
    }

    /// The same for a chat with pictures: one for each of its parts of the type `image_url`.
    pub fn prepare_chat_with(
        &self,
        template: &Template,
        chat: &Chat,
        pictures: &[PictureText],
        options: &ReplyOptions,
    ) -> Result<(Prompt, ReplySpec)> {
        // Each message with any text takes a token, and rendering takes far more memory for each.
        let with_text = chat.messages.iter().filter(|it| !text(it, "content").trim().is_empty());
        if let (at_least, limit) = (with_text.count(), options.max_prompt_tokens)
            && at_least > limit
        {
            return Err(Error::TooLong { at_least, limit });
        }
        let tools: Vec<_> = chat.tools.iter().map(Tool::read).collect::<Result<_>>()?;
        let shown = tools.iter().filter(|_| options.tool_choice != ToolChoice::None);
        let mut stand_ins = StandIns::absent_from(chat, pictures.len(), self)?;
        let mut messages = chat.messages.clone();
        let mut long_integers = LongIntegers::default();
        long_integers.take_from_calls(&mut messages);
        let mut chat = Chat {
            messages: history::read(messages, &stand_ins.pictures)?,
            tools: shown.map(|tool| tool.shown.clone()).collect(),
            add_generation_prompt: chat.add_generation_prompt && !options.continue_final_message,
            variables: chat.variables.clone(),
        };
        if let Some(system) = template.system.as_deref()
            && chat.messages.first().is_none_or(|first| first["role"] != "system")
        {
            chat.messages.insert(0, json!({ "role": "system", "content": system }));
        }
        // Muse's template has another name for the first, and DeepSeek's and Granite 3's for the second.
        for (usual, other) in
            [("reasoning_effort", "reasoning_strength"), ("enable_thinking", "thinking")]
        {
            if let Some(value) = chat.variables.get(usual).cloned() {
                chat.variables.entry(other).or_insert(value);
            }
        }
        let abilities = &template.abilities()?;
        let mut spec = ReplySpec::new(abilities.format, tools, options)?;
        spec.markers = MarkerTokens::new(self, template);

        let continued = chat.messages.last_mut().filter(|_| options.continue_final_message);
        let start = continued
            .map(|message| mark_end(message, spec.format, stand_ins.end_mark()))
            .transpose()?;
        repair::fit(&mut chat, abilities, &mut stand_ins);
        let mut rendering = self.render_or_repair(template, chat, &mut stand_ins)?;
        rendering.escaped = stand_ins.restore(long_integers.restore(rendering.escaped));
        if start.is_some() {
            cut_at_mark(&mut rendering.escaped, stand_ins.end_mark())?;
        }
        let (marks, limit) = (&stand_ins.pictures, options.max_prompt_tokens);
        let prompt = self.encode_with_pictures(rendering, marks, pictures, limit)?;
        let spec = match start {
            Some(start) => ReplySpec { start, ..spec },
            None => spec.after(&prompt.text),
        };
        Ok((prompt, spec))
    }

    /// While the template fails, tries the repairs that depend on the chat's details, mildest
    /// first.
    fn render_or_repair(
        &self,
        template: &Template,
        mut chat: Chat,
        stand_ins: &mut StandIns,
    ) -> Result<Rendering<'_>> {
        let abilities = template.abilities()?;
        let marks = if abilities.parts { stand_ins.pictures.clone() } else { vec![] };
        let render = |chat: &Chat| {
            let chat = match abilities.reasoning_in_field {
                true => chat.clone(),
                false => repair::with_reasoning_in_parts(chat),
            };
            self.render_chat(template, &pictures::in_parts(chat, &marks, !abilities.strings))
        };
        let mut outcome = render(&chat);
        for attempt in 0..5 {
            let is_refusal = match outcome {
                Err(Error::Refused(_)) => true,
                Err(Error::Template(_)) => false,
                _ => break,
            };
            let before = chat.clone();
            match attempt {
                0 => self.choose_effort(template, &mut chat),
                1 if is_refusal => repair::alternate(&mut chat.messages),
                1 => {}
                2 => repair::complete_tools(&mut chat.tools),
                3 => repair::describe_tools(&mut chat, abilities.format.call_syntax(), stand_ins),
                // Some templates loop over `tools` without checking that there are any.
                _ => _ = chat.variables.insert("tools".into(), Value::Array(vec![])),
            }
            if chat != before {
                outcome = render(&chat);
            }
        }
        outcome
    }

    /// Replaces a `reasoning_effort` that the template refuses by the nearest that it takes, and of
    /// two the higher.
    fn choose_effort(&self, template: &Template, chat: &mut Chat) {
        let asked = chat.variables.get("reasoning_effort");
        let Some(asked) = EFFORTS.iter().position(|&effort| asked.is_some_and(|it| it == effort))
        else {
            return;
        };
        let mut ranks: Vec<_> = (0..EFFORTS.len()).rev().collect();
        ranks.sort_by_key(|rank| rank.abs_diff(asked));
        let mut trial = Chat { variables: chat.variables.clone(), ..Chat::default() };
        trial.push("user", "Hello");
        for rank in ranks {
            trial.variables["reasoning_effort"] = EFFORTS[rank].into();
            if self.render_chat(template, &trial).is_ok() {
                chat.variables = trial.variables;
                return;
            }
        }
    }
}

/// Marks the end of the message that the reply continues, and returns where that is.
fn mark_end(message: &mut Value, format: ChatFormat, mark: char) -> Result<Start> {
    if !history::calls(message).is_empty() {
        return Err(Error::request(
            "continue_final_message",
            "a message with tool calls cannot be continued",
        ));
    }
    let content = text(message, "content");
    let is_reasoning = content.is_empty() && message.get(REASONING).is_some();
    // A client may start the reasoning itself, in the model's own tags.
    let is_open = format.reasoning.is_some_and(|it| {
        content.trim_start().starts_with(it.opening) && !content.contains(it.closing)
    });
    let field = if is_reasoning { REASONING } else { "content" };
    // The space shows whether the template trims the text.
    message[field] = format!("{}{mark} ", text(message, field)).into();
    Ok(if is_reasoning || is_open { Start::Reasoning } else { Start::Content })
}

/// Removes all that the template wrote after the continued message, as transformers does.
fn cut_at_mark(text: &mut String, mark: char) -> Result<()> {
    let Some((before, after)) = text.rsplit_once(mark) else {
        return Err(Error::request(
            "continue_final_message",
            "the chat template does not show the end of the last message",
        ));
    };
    text.truncate(if after.starts_with(' ') { before.len() } else { before.trim_end().len() });
    Ok(())
}
