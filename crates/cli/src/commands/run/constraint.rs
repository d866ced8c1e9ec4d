//! The flags that constrain a completion.

use std::path::PathBuf;

use anyhow::Result;
use quantmill::Constraint;

use crate::input;

#[derive(clap::Args)]
#[group(multiple = false)]
#[command(next_help_heading = "Constraints (reasoning is never constrained)")]
pub struct ConstraintFlags {
    /// Write JSON that matches this schema; {} allows any
    #[arg(long, value_name = "SCHEMA")]
    json_schema: Option<String>,
    /// The same with the schema in a file
    #[arg(long, value_name = "FILE")]
    json_schema_file: Option<PathBuf>,
    /// Write text that matches this regular expression
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true)]
    regex: Option<String>,
    /// Write one of these texts; give it once for each
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    choice: Vec<String>,
    /// Write text that matches this grammar, in GBNF or Lark
    #[arg(long, value_name = "GRAMMAR")]
    grammar: Option<String>,
    /// The same with the grammar in a file
    #[arg(long, value_name = "FILE")]
    grammar_file: Option<PathBuf>,
}

impl ConstraintFlags {
    pub fn read(&self) -> Result<Option<Constraint>> {
        let text = |inline: &Option<String>, file: &Option<PathBuf>| {
            file.as_deref().map(input::file_text).transpose().map(|text| text.or(inline.clone()))
        };
        if let Some(schema) = text(&self.json_schema, &self.json_schema_file)? {
            return Ok(Some(Constraint::JsonSchema(schema)));
        }
        let choice = (!self.choice.is_empty()).then(|| Constraint::Choice(self.choice.clone()));
        let grammar = text(&self.grammar, &self.grammar_file)?.map(Constraint::Grammar);
        Ok(self.regex.clone().map(Constraint::Regex).or(choice).or(grammar))
    }
}
