//! Reads the items of a conversation: those of the previous response, and then the new ones.

use serde_json::json;
use serde_json::value::RawValue;

use super::store::raw;
use super::tools::{Tools, flat_name};
use crate::api::history::{self, History, Part, Within, not_text};
use crate::api::policy::Leftovers;
use crate::api::{Context, Fields};
use crate::error::{Error, Result};

/// Adds the items to `history`, and returns them as they are to be stored.
pub fn read(
    fields: &mut Fields,
    context: &mut Context,
    history: &mut History,
    tools: &mut Tools,
) -> Result<Vec<Box<RawValue>>> {
    let (store, mut items) = (&context.app.store, vec![]);
    let sees = context.served.picture_reader.is_some();
    let mut add = |path: String, item: &RawValue| {
        add_item(Fields::of(path, item)?, history, tools, sees, &mut context.leftovers)?;
        items.push(item.to_owned());
        Ok::<_, Error>(())
    };
    if let Some(id) = fields.take::<String>("previous_response_id")? {
        let previous = store.get(context.scope, &id).map_err(|missing| {
            fields
                .error("previous_response_id", missing.message)
                .with_code("previous_response_not_found")
        })?;
        previous.items().try_for_each(|item| add("previous_response_id".into(), item))?;
    }
    if fields.is_string("input") {
        let text: String = fields.require("input")?;
        add("input".into(), &raw(&json!({ "role": "user", "content": text })))?;
    }
    // A reference is far smaller than its item, so the limit on a body does not bound these.
    let mut referenced_bytes = 0;
    for (index, item) in fields.take::<Vec<&RawValue>>("input")?.into_iter().flatten().enumerate() {
        let path = format!("input[{index}]");
        let Some(id) = reference(Fields::of(path.clone(), item)?)? else {
            add(path, item)?;
            continue;
        };
        let item =
            store.item(context.scope, &id).map_err(|it| Error::in_field(&path, it.message))?;
        referenced_bytes += item.get().len();
        if referenced_bytes > crate::app::MAX_BODY_BYTES {
            return Err(Error::in_field(
                &path,
                "the items referred to are larger than a body may be",
            ));
        }
        add(path, &item)?;
    }
    if items.is_empty() {
        return Err(fields.error("input", "there must be at least one item"));
    }
    Ok(items)
}

/// The id of the stored item that this one stands for, if it is a reference.
fn reference(mut item: Fields) -> Result<Option<String>> {
    let is_bare = item.peek("role").is_none() && item.peek("id").is_some();
    match &*item.kind(if is_bare { "item_reference" } else { "message" })? {
        "item_reference" => item.require("id").map(Some),
        _ => Ok(None),
    }
}

/// `sees` says whether the model reads pictures.
fn add_item(
    mut item: Fields,
    history: &mut History,
    tools: &mut Tools,
    sees: bool,
    leftovers: &mut Leftovers,
) -> Result<()> {
    match &*item.kind("message")? {
        "message" => {
            let role = match &*item.require::<String>("role")? {
                "system" | "developer" => "system",
                "user" => "user",
                "assistant" => "assistant",
                _ => {
                    return Err(
                        item.error("role", "it must be system, developer, user or assistant")
                    );
                }
            };
            if item.peek("content").is_none() {
                return Err(item.error("content", "it is required"));
            }
            let sees = sees && role == "user";
            history.say_parts(role, parts(&mut item, "content", Within::Message, sees, leftovers)?);
        }
        "reasoning" => match text(&mut item, "content", leftovers)? {
            full if !full.is_empty() => history.reason(&full),
            _ => history.reason(&text(&mut item, "summary", leftovers)?),
        },
        kind @ ("function_call" | "custom_tool_call") => {
            let namespace: Option<String> = item.take("namespace")?;
            let name = flat_name(namespace.as_deref(), &item.require::<String>("name")?);
            let arguments = match kind {
                "function_call" => item.take("arguments")?.unwrap_or_default(),
                _ => json!({ "input": item.require::<String>("input")? }).to_string(),
            };
            history.call(item.require("call_id")?, name, arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            let output = parts(&mut item, "output", Within::ToolResult, sees, leftovers)?;
            history.result(item.take("call_id")?.unwrap_or_default(), output);
        }
        "additional_tools" | "tool_search_output" => tools.add_all(&mut item, None, leftovers)?,
        "compaction" => {
            return Err(item.error("type", "only OpenAI's servers can read a compacted history"));
        }
        // The traces of hosted tools, and whatever else has no place in a prompt.
        kind => leftovers.ignore(format!("input.{kind}")),
    }
    Ok(())
}

fn text(item: &mut Fields, name: &str, leftovers: &mut Leftovers) -> Result<String> {
    parts(item, name, Within::Message, false, leftovers).map(history::text_among)
}

fn parts(
    item: &mut Fields,
    name: &str,
    within: Within,
    sees: bool,
    leftovers: &mut Leftovers,
) -> Result<Vec<Part>> {
    history::parts(item, name, |mut part| match &*part.kind("text")? {
        "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text" => {
            part.require("text").map(Part::Text)
        }
        "refusal" => part.require("refusal").map(Part::Text),
        kind @ "input_image" if sees => {
            let url = part.take("image_url")?;
            history::picture(&part, kind, url, within, leftovers)
        }
        kind => not_text(&part, kind, within, leftovers).map(Part::Text),
    })
}
