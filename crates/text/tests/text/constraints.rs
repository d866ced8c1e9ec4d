//! Constraints on a reply's content.

use quantmill_text::reply::{ChatFormat, MarkerTokens};
use quantmill_text::{Constraint, ReplyOptions, ReplySpec};
use serde_json::{Value, json};

use crate::harness::{COMPILER, accepts};

fn raw(constraint: Constraint) -> ReplySpec {
    ReplySpec::completion(Some(constraint), MarkerTokens::default())
}

#[test]
fn a_constraint_applies_once_the_reasoning_has_ended() {
    let schema =
        json!({ "type": "object", "properties": { "x": { "const": 1 } }, "required": ["x"] });
    for constraint in [
        Constraint::Json { schema, strict: true },
        Constraint::Regex(r#"\{"x": [01]\}"#.into()),
        Constraint::Choice(vec![r#"{"x": 1}"#.into(), "no".into()]),
        Constraint::Grammar(r#"root ::= "{\"x\": " [01] "}""#.into()),
        Constraint::Grammar(r#"start: "{\"x\": " /[01]/ "}""#.into()),
    ] {
        for (prompt, text, accepted) in [
            ("", r#"{"x": 1}"#, true),
            ("", "<think>\n{not JSON, é\n</think>\n\n{\"x\": 1}", true),
            ("", "<think>a</think>", false),
            ("", "<think>a", false),
            ("", r#"<think>a</think>b</think>{"x": 1}"#, false),
            ("", r#"{"x": 2}"#, false),
            ("<think>", r#"a</think>{"x": 1}"#, true),
            ("<think>", r#"{"x": 1}"#, false),
            ("</think>", r#"<think>a</think>{"x": 1}"#, false),
        ] {
            let options =
                ReplyOptions { constraint: Some(constraint.clone()), ..ReplyOptions::default() };
            let spec =
                ReplySpec::message(ChatFormat::of("<think>"), prompt, &[], &options).unwrap();
            assert_eq!(accepts(&spec, text), accepted, "{constraint:?}: {prompt}{text}");
        }
    }
}

#[test]
fn each_kind_of_constraint_allows_its_language_and_no_more() {
    let grammar = |source: &str| Constraint::Grammar(source.into());
    let lists = r#"
        # Lists of strings
        root ::= "[" ws ( item ("," ws item)* )? "]"
        item ::= (root | quoted-text) ws
        quoted-text ::= "\"" ( [^"\\\x00-\x1F] | "\\" (["\\n] | "u" [0-9a-f]{4}) )* "\""
        ws ::= | " " |
            "\n" [ \t]{0,2}
    "#;
    let lookahead = json!({ "properties": { "a": { "type": "string", "pattern": "^(?!a)" } }, "required": ["a"], "type": "object" });
    for (constraint, good, bad) in [
        (
            Constraint::Regex(r"^\d{2}/(a|é)*$".into()),
            &["12/", "12/aé"][..],
            &["1/", " 12/", "12/b"][..],
        ),
        (Constraint::Regex("a*".into()), &["", "aa"], &["b"]),
        (
            Constraint::Choice(["yes", "yes, \"sir\"", "a.c\u{7f}"].map(String::from).into()),
            &["yes", "yes, \"sir\"", "a.c\u{7f}"],
            &["", "yes,", " yes"],
        ),
        (
            grammar("\u{feff}root ::= Word{2,3} [.-]?\r\nWord ::= [a-zぁ-ゟ]+ \"s\" \" \"?\r\n"),
            &["asぁs", "ass bs cs-"],
            &["as", "a b"],
        ),
        // A lexer that takes the longest match would refuse these.
        (
            grammar(r#"root ::= "(" root ")" | [a-z]+ "s" | "ab" root"#),
            &["((cats))", "ab(abs)"],
            &["(cat)", "(as"],
        ),
        (
            grammar(r#"root ::= "'" [^']* "'" | "'a" root "!""#),
            &["'a'", "'a''!", "'a'a'b'!!"],
            &["'a''"],
        ),
        (grammar(lists), &["[]", "[ \"é\\u00e9\\\"\" ,\n\t[[]]]"], &["[,]", "[\"\n\"]", "[  ]"]),
        (grammar("root ::= .{1,} \"\\x21\""), &["\n!", "!!"], &["!"]),
        (
            grammar("start: NUMBER (\"+\" start)?\n%import common.NUMBER\n%ignore \" \""),
            &["1 + 2.5"],
            &["1 +"],
        ),
        (
            Constraint::Json { schema: lookahead, strict: false },
            &[r#"{"a": "b"}"#],
            &["{}", r#"{"a": 1}"#],
        ),
        (Constraint::Json { schema: json!([]), strict: false }, &["[1]", "null"], &["text"]),
    ] {
        let spec = raw(constraint.clone());
        good.iter().for_each(|text| assert!(accepts(&spec, text), "{constraint:?}: {text}"));
        bad.iter().for_each(|text| assert!(!accepts(&spec, text), "{constraint:?}: {text}"));
    }
}

#[test]
fn a_constraint_that_cannot_be_enforced_is_refused_in_one_line() {
    let (strict, grammar) = (
        |schema| Constraint::Json { schema, strict: true },
        |source: &str| Constraint::Grammar(source.into()),
    );
    let chain = String::from_iter((0..9999).map(|index| format!("r{index} ::= r{}\n", index + 1)));
    let doubling =
        String::from_iter((0..99).map(|index| format!("r{index} ::= r{0} r{0}\n", index + 1)));
    for (constraint, expected) in [
        (strict(json!([])), "must be an object"),
        (strict(json!({ "properties": { "a": { "uniqueItems": true } } })), "property `a`"),
        (strict(json!({ "type": "integer", "minimum": 2, "maximum": 1 })), "Unsatisfiable"),
        (strict(json!({ "$ref": "#/$defs/missing" })), "missing"),
        (Constraint::Regex("(?=a)".into()), "the regex cannot be enforced: look-around"),
        (Constraint::Choice(vec![]), "it is empty"),
        (grammar("root ::= a\n\na ::= (\"b\""), "line 3: expected `)`"),
        (grammar("root ::= missing"), "no rule `missing`"),
        (grammar("a ::= \"b\""), "no rule `root`"),
        (grammar("root ::= <[1000]>"), "rules for tokens"),
        (grammar(&format!("root ::= {}", "(".repeat(9999))), "nested more than 64"),
        (grammar(&format!("root ::= r0\n{chain}")), "over 500 rules"),
        (grammar(&format!("root ::= r0\n{doubling}")), "no rule `r99`"),
        (grammar("start: missing"), "missing"),
    ] {
        let error = COMPILER.guide(&raw(constraint)).err().unwrap().to_string();
        assert!(error.contains(expected) && !error.contains('\n'), "{error}");
    }
}

#[test]
fn a_number_that_would_take_gigabytes_to_constrain_is_refused_only_if_strict() {
    let multiple = |step: u32, strict| {
        let schema = json!({ "type": "integer", "minimum": 0, "maximum": (1u64 << 53) - 1, "multipleOf": step });
        raw(Constraint::Json { schema, strict })
    };
    let error = COMPILER.guide(&multiple(1 << 24, true)).err().unwrap().to_string();
    assert!(error.contains("too complex"), "{error}");
    let loose = multiple(1 << 24, false);
    assert_eq!(["16777216", "-1", "[]"].map(|text| accepts(&loose, text)), [true, false, false]);
    for step in [3600, 86_400, 1_000_000] {
        let fits = |number: u32| accepts(&multiple(step, true), &number.to_string());
        assert!(fits(37 * step) && !fits(37 * step + 1), "{step}");
    }
}

#[test]
fn the_longest_chain_of_rules_or_references_does_not_overflow_the_stack() {
    let lark = |count: usize, depth: usize| {
        let (opening, closing) = ("(".repeat(depth), ")".repeat(depth));
        let rules = (0..count).map(|index| format!("r{index}:{opening}r{}{closing}\n", index + 1));
        Constraint::Grammar(format!("start:r0\n{}r{count}:\"1\"", String::from_iter(rules)))
    };
    let link =
        |index: usize| (index.to_string(), json!({ "$ref": format!("#/$defs/{}", index + 1) }));
    let mut schema = json!({ "$ref": "#/$defs/0", "$defs": Value::from_iter((0..8000).map(link)) });
    schema["$defs"]["8000"] = json!({ "const": 1 });
    for constraint in [lark(10_000, 0), lark(2000, 25), Constraint::Json { schema, strict: false }]
    {
        assert!(accepts(&raw(constraint), "1"));
    }
}
