//! Rules for the values of a JSON schema, in any syntax of arguments.
//!
//! llguidance compiles schemas only to JSON, and only with properties in the schema's order. A
//! model that starts with a later property would then lose all the optional ones before it. So
//! objects and arrays are built here, and llguidance gets the numbers and the quoted strings.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::refusal::{json_rule, place, refused};
use super::rules::{Rules, either, pattern, quote};
use super::strings::{conditions, has_long_count};
use crate::Result;
use crate::schema::{Branch, INEXACT, Type, branches};
use crate::syntax::{Arguments, GEMMA_QUOTE, Tags, write_value};

/// A rule's parameter has this many bits, one for each property that has been written.
const MAX_PROPERTIES: usize = 64;

const MAX_DEPTH: usize = 64;

/// The keywords of objects and arrays that are not enforced here.
const UNSUPPORTED: [&str; 5] =
    [INEXACT, "patternProperties", "minProperties", "maxProperties", "prefixItems"];

const QUOTED_KEY: &str = r#"/"([^"\\\x00-\x1F]|\\["\\nrt])*"/"#;
const BARE_KEY: &str = r#"/[^\x00-\x20:=,<>(){}\[\]"'][^\x00-\x1F:=,<>(){}\[\]"]{0,60}/"#;
const SINGLE_QUOTED: &str = r"/'([^'\\\x00-\x1F]|\\['\x22\\nrt])*'/";

/// What becomes of schemas that are not strict.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loose {
    /// Each keyword is enforced if it can be.
    Enforced,
    /// The same, but for `multipleOf`, whose cost shows only when the whole grammar is compiled.
    WithoutMultiples,
    Ignored,
}

pub struct Values<'a> {
    rules: &'a mut Rules,
    root: &'a Value,
    /// Whose schema it is, if it is strict.
    strict: Option<&'a str>,
    loose: Loose,
    /// How nested values are written: as JSON, as JSON or Python, or as Gemma writes them.
    notation: Arguments,
    /// The rule of each schema so far, which is how a recursive schema finds its own.
    known: HashMap<Value, String>,
    /// The properties that lead to the present schema, and how many schemas do.
    path: Vec<String>,
    depth: usize,
}

impl<'a> Values<'a> {
    pub fn new(
        rules: &'a mut Rules,
        root: &'a Value,
        strict: Option<&'a str>,
        loose: Loose,
        form: Arguments,
    ) -> Self {
        // Templates with tags write Python's `True` as often as JSON's.
        let notation = if matches!(form, Arguments::Tagged(_)) { Arguments::Python } else { form };
        Self { rules, root, strict, loose, notation, known: HashMap::new(), path: vec![], depth: 0 }
    }

    /// The arguments of a call, whose schema is the root.
    pub fn arguments(&mut self, form: Arguments) -> Result<String> {
        let mut objects = branches(self.root, self.root);
        objects.retain(|branch| branch.kind == Type::Object);
        if objects.is_empty() {
            return self.object(&json!({}), form);
        }
        let object =
            |branch: &Branch| self.check(branch).and_then(|()| self.object(&branch.schema, form));
        Ok(either(objects.iter().map(object).collect::<Result<Vec<_>>>()?))
    }

    pub fn value(&mut self, schema: &Value) -> Result<String> {
        if let Some(name) = self.known.get(schema) {
            return Ok(name.clone());
        }
        if self.depth >= MAX_DEPTH && *schema != true {
            self.give_up(format!("it is nested more than {MAX_DEPTH} deep"))?;
            return self.value(&true.into());
        }
        let name = self.rules.reserve();
        self.known.insert(schema.clone(), name.clone());
        self.depth += 1;
        let alternatives = branches(schema, self.root)
            .iter()
            .map(|it| self.branch(it))
            .collect::<Result<Vec<_>>>()?;
        self.depth -= 1;
        self.rules.define(&name, &either(alternatives));
        Ok(name)
    }

    /// Passes over something that cannot be enforced, unless the schema is strict.
    fn give_up(&self, problem: String) -> Result<()> {
        self.strict.map_or(Ok(()), |what| Err(refused(place(what, &self.path), problem)))
    }

    fn check(&self, branch: &Branch) -> Result<()> {
        let is_tuple = branch.schema["items"].is_array().then_some("items");
        match UNSUPPORTED
            .into_iter()
            .find(|&keyword| branch.schema.get(keyword).is_some())
            .or(is_tuple)
        {
            Some(keyword) => {
                self.give_up(format!("this use of `{keyword}` needs a model whose calls are JSON"))
            }
            None => Ok(()),
        }
    }

    fn branch(&mut self, branch: &Branch) -> Result<String> {
        self.check(branch)?;
        let Branch { kind, schema } = branch;
        let notation = self.notation;
        let written = |values: &[Value]| {
            let forms =
                [notation, if notation == Arguments::Gemma { notation } else { Arguments::Json }];
            let texts = values
                .iter()
                .flat_map(|value| forms.map(|form| write_value(value, form, &mut String::from)));
            either(texts.map(|text| quote(&text)))
        };
        match (kind, schema["enum"].as_array()) {
            (Type::String, _) if notation == Arguments::Gemma => {
                Ok(format!("{} {}", quote(GEMMA_QUOTE), self.raw_string(schema, "", GEMMA_QUOTE)?))
            }
            (_, Some(values)) => Ok(self.rules.terminal(written(values))),
            // Some of Gemma's templates write Python's word.
            (Type::Null, _) if notation == Arguments::Gemma => Ok(r#"("null" | "None")"#.into()),
            (Type::Null, _) => Ok(self.rules.terminal(written(&[Value::Null]))),
            (Type::Boolean, _) => Ok(self.rules.terminal(written(&[true.into(), false.into()]))),
            (Type::String, _) if notation == Arguments::Python && conditions(schema).is_empty() => {
                Ok(either([self.scalar(schema)?, SINGLE_QUOTED.into()]))
            }
            (Type::String | Type::Number, _) => self.scalar(schema),
            (Type::Array, _) => self.array(schema),
            (Type::Object, _) if notation == Arguments::Gemma => self.object(schema, notation),
            (Type::Object, _) => self.object(schema, Arguments::Json),
        }
    }

    /// A number or a string in JSON.
    fn scalar(&mut self, schema: &Value) -> Result<String> {
        let bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];
        let keeps_multiples = self.strict.is_some() || self.loose == Loose::Enforced;
        let keywords = ["type", "minLength", "maxLength", "pattern", "format"]
            .into_iter()
            .chain(bounds)
            .chain(keeps_multiples.then_some("multipleOf"));
        let own: Vec<_> =
            keywords.filter_map(|keyword| Some((keyword, schema.get(keyword)?.clone()))).collect();
        let mut body = json_rule(&Value::from_iter(own.clone()), self.strict.is_some(), "");
        if let Some(problem) =
            (own.len() > 1).then(|| self.rules.problem_of(body.clone())).flatten()
        {
            self.give_up(problem)?;
            body = json_rule(&json!({ "type": schema["type"] }), false, "");
        }
        Ok(self.rules.rule(body))
    }

    /// A string without escapes, and then `padding` and `end`.
    fn raw_string(&mut self, schema: &Value, padding: &str, end: &str) -> Result<String> {
        let mut terms = vec![];
        for condition in conditions(schema) {
            let problem = |term: &String| self.rules.problem_of(format!("ALL\nALL: {term}"));
            match condition.as_ref().map_or_else(|problem| Some(problem.clone()), problem) {
                None => terms.extend(condition),
                Some(problem) => self.give_up(problem)?,
            }
        }
        if terms.is_empty() {
            return Ok(self.rules.until(end));
        }
        let (terms, padding, end) = (terms.join(" & "), quote(padding), quote(end));
        // To keep the end marker out of a long counted repetition, the lexer would have to search
        // all its counts at each token. The string then ends at the first marker at which it is
        // valid.
        Ok(match has_long_count(&terms) {
            true => {
                self.rules.lazy(format!("({terms} & ~({padding}? {end} TEXT)) {padding} {end}"))
            }
            false => self.rules.terminal(format!("({terms} & ~(TEXT {end} TEXT)) {padding} {end}")),
        })
    }

    fn array(&mut self, schema: &Value) -> Result<String> {
        let is_uniform = schema["items"].is_object() && schema.get("prefixItems").is_none();
        let item = self.value(if is_uniform { &schema["items"] } else { &Value::Bool(true) })?;
        let count = |keyword: &str| schema[keyword].as_u64().map(|count| count.min(1 << 20));
        let least = count("minItems").unwrap_or(0);
        let more = match count("maxItems").filter(|&most| most >= least) {
            Some(0) => return Ok(r#""[" "]""#.into()),
            Some(most) => format!("{{{},{}}}", least.saturating_sub(1), most - 1),
            None => format!("{{{},}}", least.saturating_sub(1)),
        };
        let optional = if least == 0 { "?" } else { "" };
        Ok(format!(r#""[" ({item} (COMMA {item}){more}){optional} "]""#))
    }

    /// An object with its properties in any order, each at most once.
    fn object(&mut self, schema: &Value, form: Arguments) -> Result<String> {
        let (mut properties, required) = properties(schema);
        let mut others = schema
            .get("additionalProperties")
            .filter(|_| schema.get("patternProperties").is_none());
        if properties.len() > MAX_PROPERTIES {
            self.give_up(format!("it has over {MAX_PROPERTIES} properties"))?;
            properties.truncate(MAX_PROPERTIES);
            others = None;
        }
        let (required, others) =
            (required.min(properties.len()), others.unwrap_or(&Value::Bool(true)));

        let is_python = self.notation == Arguments::Python;
        let key = |name: &str| {
            let quoted = Value::from(name).to_string();
            match form {
                Arguments::Json if is_python && !name.contains(['\'', '\\']) => {
                    either([quoted, format!("'{name}'")].map(|it| quote(&it)))
                }
                Arguments::Json => quote(&quoted),
                _ => quote(name),
            }
        };
        // `members` is one member and then `rest`. The parameter of both says which have been
        // written.
        let (members, rest) = (self.rules.reserve(), self.rules.reserve());
        let mut alternatives = vec![];
        for (bit, &(name, property)) in properties.iter().enumerate() {
            self.path.push(name.into());
            let member = self.member(&key(name), property, form)?;
            self.path.pop();
            alternatives.push(format!("{member} {rest}::set_bit({bit}) %if bit_clear({bit})"));
        }
        let mut has_room = format!("%if not(is_ones([0:{}]))", properties.len());
        if *others != false {
            let any = match form {
                Arguments::Json if is_python => either([QUOTED_KEY.into(), SINGLE_QUOTED.into()]),
                Arguments::Json => QUOTED_KEY.into(),
                _ => BARE_KEY.into(),
            };
            let unlisted = properties.iter().map(|(name, _)| format!(" & ~{}", key(name)));
            let key = self.rules.terminal(format!("{any}{}", String::from_iter(unlisted)));
            alternatives.push(format!("{} {rest}::_", self.member(&key, others, form)?));
            has_room.clear();
        }

        let (opening, comma, closing) = match form {
            Arguments::Json | Arguments::Gemma => (r#""{""#, "COMMA", r#""}""#),
            Arguments::Python => (r#""(""#, "COMMA", r#"")""#),
            Arguments::Tagged(_) => (r#""""#, "", ""),
        };
        if alternatives.is_empty() {
            return Ok(format!("{opening} {closing}"));
        }
        let (is_whole, optional) = match required {
            0 => (String::new(), "?"),
            _ => (format!("%if is_ones([0:{required}])"), ""),
        };
        self.rules.define(&format!("{members}::_"), &alternatives.join(" | "));
        self.rules.define(
            &format!("{rest}::_"),
            &format!(r#""" {is_whole} | {comma} {members}::_ {has_room}"#),
        );
        Ok(format!("{opening} ({members}::0x0){optional} {closing}"))
    }

    fn member(&mut self, key: &str, schema: &Value, form: Arguments) -> Result<String> {
        let body = match form {
            Arguments::Json | Arguments::Gemma => format!("{key} COLON {}", self.value(schema)?),
            Arguments::Python => format!(r#"{key} "=" {}"#, self.value(schema)?),
            Arguments::Tagged(tags) => {
                let branches = branches(schema, self.root);
                let tagged = |branch: &Branch| self.tagged(key, branch, tags);
                let alternatives = branches.iter().map(tagged).collect::<Result<Vec<_>>>()?;
                format!("{} BREAK?", either(alternatives))
            }
        };
        Ok(self.rules.rule(body))
    }

    fn tagged(&mut self, key: &str, branch: &Branch, tags: Tags) -> Result<String> {
        let padding = quote(tags.padding);
        if branch.kind == Type::String {
            self.check(branch)?;
            let value = self.raw_string(&branch.schema, tags.padding, tags.end)?;
            return Ok(format!(
                "{} {padding} {value}",
                pattern(tags.string_key.unwrap_or(tags.key), key)
            ));
        }
        let ending = quote(&format!("{}{}", tags.padding, tags.end));
        Ok(format!("{} {padding} {} {ending}", pattern(tags.key, key), self.branch(branch)?))
    }
}

/// The names and schemas of an object's properties, the required ones first, and how many those
/// are.
fn properties(schema: &Value) -> (Vec<(&str, &Value)>, usize) {
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let mut properties: Vec<_> = required.map(|name| (name, &schema["properties"][name])).collect();
    properties.sort_by_key(|&(name, _)| name);
    properties.dedup_by_key(|&mut (name, _)| name);
    let count = properties.len();
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        if *property != false
            && properties[..count].binary_search_by_key(&name.as_str(), |&(name, _)| name).is_err()
        {
            properties.push((name, property));
        }
    }
    (properties, count)
}
