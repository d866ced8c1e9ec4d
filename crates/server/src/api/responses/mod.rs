//! OpenAI's Responses: `/v1/responses`.

mod input;
mod item;
mod store;
mod tools;
mod writer;

use quantmill_text::{Chat, ReplyOptions};
use serde_json::{Value, json};

pub use self::store::Store;
use self::tools::Tools;
use self::writer::ResponseWriter;
use super::history::History;
use super::{Context, Fields, MAX_TOOLS_BYTES, Parsed, options};
use crate::error::Result;
use crate::request::Input;

pub fn parse(fields: &mut Fields, context: &mut Context) -> Result<Parsed> {
    fields.bound("tools", MAX_TOOLS_BYTES)?;
    let mut settings = repeated_settings(fields);
    let mut tools = Tools::default();
    tools.add_all(fields, None, &mut context.leftovers)?;

    // Instructions are not inherited from the previous response.
    let mut history = History::default();
    if let Some(text) = fields.take::<String>("instructions")?.filter(|text| !text.is_empty()) {
        history.say("system", text);
    }
    let items = input::read(fields, context, &mut history, &mut tools)?;
    let tool_choice = tools.choice(fields)?;
    let mut chat = Chat {
        messages: history.0,
        tools: tools.declared,
        variables: fields.take("chat_template_kwargs")?.unwrap_or_default(),
        ..Chat::default()
    };
    let (mut reasoning, mut text) = (fields.object("reasoning")?, fields.object("text")?);
    options::set_effort(&mut chat, reasoning.take("effort")?);

    let mut request = options::read(fields, context, Input::Chat(chat))?;
    options::accept_hosted_model(&mut request, context);
    options::format(&mut text, "format", &mut request)?;
    request.max_tokens = fields.limit("max_output_tokens", 1)?.unwrap_or(usize::MAX);
    let parallel_tool_calls = fields.take("parallel_tool_calls")?.unwrap_or(true);
    request.reply = ReplyOptions { tool_choice, parallel_tool_calls, ..request.reply };
    for name in fields.take::<Vec<String>>("include")?.into_iter().flatten() {
        match &*name {
            "message.output_text.logprobs" => {
                context
                    .leftovers
                    .refuse("include".into(), "only chats and completions have logprobs");
            }
            _ => context.leftovers.ignore(format!("include.{name}")),
        }
    }
    [reasoning, text].iter().for_each(|nested| context.leftovers.add(nested));

    let sampling = request.sampling.clone().or(&context.served.sampling);
    for (name, value) in [("temperature", sampling.temperature), ("top_p", sampling.top_p)] {
        // The f32 is widened through its text, so that 0.7 does not become 0.699999988079071.
        settings[name] = value.unwrap_or(1.0).to_string().parse::<f64>().ok().into();
    }
    fields.take::<Value>("metadata")?;
    let stored = fields.take("store")?.unwrap_or(true).then_some((context.scope, items));
    Ok((request, Box::new(ResponseWriter::new(settings, tools.targets, stored))))
}

/// The fields that a response repeats from its request, with their defaults.
fn repeated_settings(fields: &Fields) -> Value {
    let mut settings = json!({
        "instructions": null,
        "max_output_tokens": null,
        "metadata": {},
        "parallel_tool_calls": true,
        "previous_response_id": null,
        "reasoning": null,
        "store": true,
        "text": { "format": { "type": "text" } },
        "tool_choice": "auto",
        "tools": [],
        "user": null,
    });
    for (name, value) in settings.as_object_mut().into_iter().flatten() {
        if let Some(Ok(given)) = fields.peek(name).map(serde_json::from_str) {
            *value = given;
        }
    }
    settings
}
