//! The tools of a request: functions, free-form tools, and namespaces of either.

use std::collections::HashMap;

use quantmill_text::ToolChoice;
use serde_json::{Value, json};

use crate::api::Fields;
use crate::api::policy::Leftovers;
use crate::error::Result;

#[derive(Default)]
pub struct Tools {
    /// In the shapes of Chat Completions.
    pub declared: Vec<Value>,
    /// By the name that the model knows.
    pub targets: HashMap<String, Target>,
}

/// A tool as the client knows it.
#[derive(Clone, Default)]
pub struct Target {
    pub name: String,
    pub namespace: Option<String>,
    /// Whether it takes free-form text. The model sees it as a function of one string, `input`.
    pub is_custom: bool,
}

/// Templates know no namespaces, so the model sees one as the start of a name.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or(name.into(), |space| format!("{}__{name}", space.trim_end_matches('_')))
}

impl Tools {
    /// Adds the `tools` of an object.
    pub fn add_all(
        &mut self,
        owner: &mut Fields,
        namespace: Option<&str>,
        leftovers: &mut Leftovers,
    ) -> Result<()> {
        for tool in owner.objects("tools")? {
            let mut tool = tool?;
            match &*tool.kind("function")? {
                kind @ ("function" | "custom") => self.add(tool, kind, namespace)?,
                "namespace" if namespace.is_none() => {
                    let name: String = tool.require("name")?;
                    self.add_all(&mut tool, Some(&name), leftovers)?;
                }
                hosted => leftovers.ignore(format!("tools.{hosted}")),
            }
        }
        Ok(())
    }

    fn add(&mut self, mut tool: Fields, kind: &str, namespace: Option<&str>) -> Result<()> {
        let name: String = tool.require("name")?;
        let flat_name = flat_name(namespace, &name);
        let mut definition = json!({ "name": flat_name });
        for key in ["description", "parameters", "strict", "format"] {
            if let Some(value) = tool.take(key)? {
                definition[key] = value;
            }
        }
        // A later definition replaces an earlier one.
        let target =
            Target { name, namespace: namespace.map(String::from), is_custom: kind == "custom" };
        if self.targets.insert(flat_name.clone(), target).is_some() {
            self.declared.retain(|earlier| name_of(earlier) != flat_name);
        }
        self.declared.push(json!({ "type": kind, kind: definition }));
        Ok(())
    }

    /// Reads `tool_choice`. A choice of `allowed_tools` removes all others.
    pub fn choice(&mut self, fields: &mut Fields) -> Result<ToolChoice> {
        let choice: Value = fields.take("tool_choice")?.unwrap_or("auto".into());
        let named = |it: &Value| Some(flat_name(it["namespace"].as_str(), it["name"].as_str()?));
        let mut mode = choice.as_str();
        if let Some(allowed) = choice["tools"].as_array() {
            let allowed = Vec::from_iter(allowed.iter().filter_map(named));
            self.declared.retain(|tool| allowed.iter().any(|name| name == name_of(tool)));
            mode = choice["mode"].as_str();
        }
        match (mode, choice["type"].as_str(), named(&choice)) {
            (Some("none"), ..) => Ok(ToolChoice::None),
            (Some("auto"), ..) => Ok(ToolChoice::Auto),
            (Some("required"), ..) => Ok(ToolChoice::Required),
            (_, Some("function" | "custom"), Some(name)) => Ok(ToolChoice::Function(name)),
            _ => Err(fields.error(
                "tool_choice",
                "it is none, auto, required, a function or a custom tool; there are no hosted tools",
            )),
        }
    }
}

fn name_of(declared: &Value) -> &str {
    let kind = declared["type"].as_str().unwrap_or("");
    declared[kind]["name"].as_str().unwrap_or("")
}
