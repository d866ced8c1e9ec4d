//! The grammar of a whole reply. It allows only what the parser of the same syntax reads back.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};

use super::gbnf;
use super::refusal::{check_strict, json_rule, problem_of, problem_of_lark, refused};
use super::rules::{Rules, either, pattern, quote};
use super::values::{Loose, Values};
use crate::chat::Tool;
use crate::reply::spec::Start;
use crate::syntax::Arguments;
use crate::{Constraint, ReplySpec, Result};

/// The name of the grammar that a request gives.
const GIVEN: &str = "given";

pub fn grammar(spec: &ReplySpec, loose: Loose) -> Result<TopLevelGrammar> {
    let mut builder = Builder { spec, loose, rules: Rules::default(), given: None };
    let constraint = spec.constraint.as_deref().filter(|_| !spec.must_call);
    let content = constraint.map(|constraint| builder.content(constraint)).transpose()?;
    let start = match spec.format.message_end() {
        Some(_) if spec.format.is_harmony() => builder.messages(content),
        Some(_) => builder.addressed_messages(content),
        None => builder.reply(content),
    }?;
    let mut grammar = TopLevelGrammar::from_lark(builder.rules.finish(&start));
    let named =
        |lark| GrammarWithLexer { name: Some(GIVEN.into()), ..GrammarWithLexer::from_lark(lark) };
    grammar.grammars.extend(builder.given.map(named));
    Ok(grammar)
}

struct Builder<'a> {
    spec: &'a ReplySpec,
    loose: Loose,
    rules: Rules,
    /// The request's own grammar, in Lark.
    given: Option<String>,
}

impl Builder<'_> {
    /// Optional reasoning, and then content or calls. `content` is the rule of constrained content.
    fn reply(&mut self, content: Option<String>) -> Result<String> {
        let (spec, syntax) = (self.spec, self.spec.format.call_syntax());
        let triggers = self.triggers()?;
        // The rule for `opening`, then free text up to a call's trigger, and then the calls.
        let after_text = |rules: &mut Rules, opening: &str| {
            let usable = triggers.iter().filter(|_| !syntax.only_at_start);
            let call = |(trigger, calls): &(&str, String)| {
                format!("{} {calls}", rules.lazy(format!("{opening} TEXT {}", quote(trigger))))
            };
            usable.map(call).collect::<Vec<_>>()
        };

        let mut bodies = vec![];
        if let Some((trigger, calls)) = triggers.first() {
            bodies.push(format!(
                "{} {calls}",
                self.rules.terminal(format!("SPACE? {}", quote(trigger)))
            ));
        }
        match content {
            _ if spec.must_call => {}
            Some(content) => bodies.push(content),
            None if syntax.only_at_start => bodies.push(r"/\s*[^\s{](?s:.*)/".into()),
            None => bodies = [vec!["TEXT".into()], after_text(&mut self.rules, "")].concat(),
        }
        let body = self.rules.rule(either(bodies));

        let Some(reasoning) = spec.format.reasoning.filter(|_| spec.start != Start::Content) else {
            return Ok(body);
        };
        let opening = if spec.start == Start::Opening {
            format!("SPACE? {}", quote(reasoning.opening))
        } else {
            String::new()
        };
        let thought = self.rules.lazy(format!("{opening} TEXT {}", quote(reasoning.closing)));
        let mut replies = after_text(&mut self.rules, &opening);
        replies.push(format!("{thought} SPACE? {body}"));
        replies.extend((spec.start == Start::Opening).then_some(body));
        Ok(either(replies))
    }

    /// Each trigger, with a rule for all that follows it.
    fn triggers(&mut self) -> Result<Vec<(&'static str, String)>> {
        let syntax = self.spec.format.call_syntax();
        let (before_name, after_name) = syntax.head[0].split_once("$name").unwrap_or_default();
        let Some(call) = self.call(&pattern(after_name, ""))? else { return Ok(vec![]) };
        let tail = either(syntax.tail.iter().map(|tail| pattern(tail, "")));
        let call = self.rules.rule(format!("{call} {tail}"));
        let further = match self.spec.many_calls {
            true => format!(
                "({} {} {call})*",
                pattern(syntax.separator[0], ""),
                pattern(before_name, "")
            ),
            false => String::new(),
        };
        // Nemotron 3 ends its turn with a line break. If only a separator could start with one, it
        // would have to call again and again.
        let closing = pattern(syntax.closing[0], "");
        let calls = self.rules.rule(format!("{call} {further} {closing} BREAK?"));
        let after = |&trigger: &&'static str| match before_name.strip_prefix(trigger) {
            Some(rest) => (trigger, format!("{} {calls}", pattern(rest, ""))),
            None => (
                trigger,
                format!("{} {} {calls}", pattern(syntax.opening[0], ""), pattern(before_name, "")),
            ),
        };
        Ok(syntax.triggers.iter().map(after).collect())
    }

    /// Harmony's messages: any that are analysis or commentary, and then the final one or a call.
    fn messages(&mut self, content: Option<String>) -> Result<String> {
        let is_free = content.is_none() && !self.spec.must_call;
        let next = r#""<|start|>assistant""#;
        let text = format!("{} {next}", self.rules.until("<|end|>"));
        let header = |channel: &str| quote(&format!("<|channel|>{channel}<|message|>"));
        let channels =
            if is_free { &["analysis", "commentary", "final"][..] } else { &["analysis"] };
        let earlier = format!("({} {text})*", either(channels.iter().copied().map(header)));

        // The recipient comes before or after the channel.
        let channel = self.rules.terminal(r#""<|channel|>" ("commentary" | "analysis")"#);
        let kind = self.rules.terminal(r#"" "? ("<|constrain|>"? " "? "json")? "<|message|>""#);
        let mut last = vec![];
        for (before, after) in [(&*channel, ""), ("", &*channel)] {
            let recipient = self.rules.terminal(format!(r#"{before} " to=functions.""#));
            let rest = self.rules.terminal(format!(r#"{after} ({kind} & ~("json" TEXT))"#));
            last.extend(self.call(&rest)?.map(|call| format!("{recipient} {call}")));
        }
        let content = content.or(is_free.then(|| "TEXT".into()));
        let final_header =
            self.rules.terminal(format!(r#""<|channel|>final" ({kind} & ~("json" TEXT))"#));
        last.extend(content.iter().map(|content| format!("{final_header} {content}")));
        Ok(self.resumed(format!("{earlier} {}", either(last)), &text, content, is_free))
    }

    /// Muse's messages: any to itself, and then one to the user or one to each function that it calls.
    fn addressed_messages(&mut self, content: Option<String>) -> Result<String> {
        let (spec, syntax) = (self.spec, self.spec.format.call_syntax());
        let is_free = content.is_none() && !spec.must_call;
        let text = format!(r#"{} "<|start|>assistant""#, self.rules.until("<|eom|>"));
        let header = |recipient: &str| quote(&format!(" to={recipient}<|message|>"));
        let recipients = if is_free { &["self", "commentary"][..] } else { &["self"] };
        let earlier = format!("({} {text})*", either(recipients.iter().copied().map(header)));

        let [opening, closing] =
            [[syntax.triggers[0], syntax.opening[0]], [syntax.tail[0], syntax.closing[0]]]
                .map(|parts| pattern(&parts.concat(), ""));
        let mut calls = vec![];
        for tool in spec.tools.iter() {
            let (head, arguments) =
                (pattern(syntax.head[0], &quote(&tool.name)), self.arguments(tool)?);
            calls.push(format!("{} {opening} {head} {arguments} {closing}", header(&tool.name)));
        }
        let calls = (!calls.is_empty()).then(|| self.rules.rule(either(calls))).map(|call| {
            match spec.many_calls {
                true => format!(r#"{call} ("<|eom|><|start|>assistant" {call})*"#),
                false => call,
            }
        });
        let content = content.or(is_free.then(|| "TEXT".into()));
        let last =
            calls.into_iter().chain(content.iter().map(|it| format!("{} {it}", header("user"))));
        Ok(self.resumed(format!("{earlier} {}", either(last)), &text, content, is_free))
    }

    /// `messages`, after the rest of a message that the prompt has begun. `text` ends such a message.
    fn resumed(
        &self,
        messages: String,
        text: &str,
        content: Option<String>,
        is_free: bool,
    ) -> String {
        match (self.spec.start, content) {
            (Start::Opening, _) => messages,
            (Start::Content, Some(content)) if is_free => format!("{content} | {text} {messages}"),
            (Start::Content, Some(content)) => content,
            _ => format!("{text} {messages}"),
        }
    }

    /// A tool's name, `after_name` and its arguments, if there are any tools.
    fn call(&mut self, after_name: &str) -> Result<Option<String>> {
        let spec = self.spec;
        let call = |tool: &Tool| {
            Ok(format!("{} {after_name} {}", quote(&tool.name), self.arguments(tool)?))
        };
        let calls = spec.tools.iter().map(call).collect::<Result<Vec<_>>>()?;
        Ok((!calls.is_empty()).then(|| self.rules.rule(either(calls))))
    }

    fn arguments(&mut self, tool: &Tool) -> Result<String> {
        let (form, any) = (self.spec.format.call_syntax().arguments, json!({}));
        let what = tool.strict.then(|| format!("the schema of the strict tool `{}`", tool.name));
        what.iter().try_for_each(|what| check_strict(&tool.parameters, what))?;
        if tool.strict && form == Arguments::Json {
            return Ok(self.rules.rule(json_rule(&tool.parameters, true, " ?")));
        }
        let schema =
            if tool.strict || self.loose != Loose::Ignored { &tool.parameters } else { &any };
        Values::new(&mut self.rules, schema, what.as_deref(), self.loose, form).arguments(form)
    }

    fn content(&mut self, constraint: &Constraint) -> Result<String> {
        let checked = |what: &str, body: String| match problem_of(&format!("ALL\nALL: {body}")) {
            Some(problem) => Err(refused(what, problem)),
            None => Ok(body),
        };
        Ok(match constraint {
            Constraint::Json { schema, strict } => {
                format!("SPACE? {}", self.json(schema, *strict)?)
            }
            Constraint::Regex(regex) => {
                checked("the regex", format!("/(?:{})/", llguidance::regex_to_lark(regex, "d")))?
            }
            Constraint::Choice(texts) if texts.is_empty() => {
                return Err(refused("the choice", "it is empty"));
            }
            Constraint::Choice(texts) => {
                self.rules.terminal(either(texts.iter().map(|text| quote(text))))
            }
            Constraint::Grammar(source) => {
                let lark = match gbnf::is_gbnf(source) {
                    true => gbnf::to_lark(source)
                        .map_err(|problem| refused("the GBNF grammar", problem))?,
                    false => source.clone(),
                };
                if let Some(problem) = problem_of_lark(lark.clone()) {
                    return Err(refused("the grammar", problem));
                }
                self.given = Some(lark);
                format!("@{GIVEN}")
            }
        })
    }

    /// The model is not shown a response's schema, so its properties keep their order where they
    /// can.
    fn json(&mut self, schema: &Value, strict: bool) -> Result<String> {
        if strict {
            check_strict(schema, "the response's schema")?;
        } else if self.loose == Loose::Ignored {
            return Ok(self.rules.rule(json_rule(&true.into(), false, " ")));
        } else if self.loose == Loose::WithoutMultiples
            || problem_of(&json_rule(schema, false, " ")).is_some()
        {
            return Values::new(&mut self.rules, schema, None, self.loose, Arguments::Json)
                .value(schema);
        }
        Ok(self.rules.rule(json_rule(schema, strict, " ")))
    }
}
