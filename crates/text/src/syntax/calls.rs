//! The syntaxes of tool calls, one row each. The parser, the grammar and the writer all follow from
//! a row.
//!
//! A reply's calls are written as
//!
//! ```text
//! trigger opening  head ARGUMENTS tail  (separator  head ARGUMENTS tail)*  closing
//! ```
//!
//! Each part but the trigger is a [pattern](super::cursor::Cursor::pattern). Where a part has a
//! list, the first entry is what the template writes and a grammar enforces. The parser also takes
//! the others, which models are known to write. A grammar allows every trigger and tail.

type Patterns = &'static [&'static str];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallSyntax {
    pub name: &'static str,
    /// Texts that are all in the source of a template with this syntax.
    pub signs: Patterns,
    /// What ends the content. A trigger with which the head starts is a part of the head.
    pub triggers: Patterns,
    /// Whether the trigger is ordinary text anywhere but at the start of the content.
    pub only_at_start: bool,
    pub opening: Patterns,
    /// It has the function's `$name`, and perhaps an `$id`.
    pub head: Patterns,
    pub arguments: Arguments,
    pub tail: Patterns,
    pub separator: Patterns,
    pub closing: Patterns,
}

/// How the arguments of a call are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arguments {
    /// `{"a": "x", "n": 1}`
    Json,
    /// `(a="x", n=1)`
    Python,
    /// `{a:<|"|>x<|"|>,n:1}`
    Gemma,
    /// Each value in tags of its own, and strings without quotes or escapes.
    Tagged(Tags),
}

/// What Gemma 4 puts on both sides of a string, within which nothing is escaped.
pub const GEMMA_QUOTE: &str = "<|\"|>";

/// An argument is `key padding VALUE padding end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tags {
    /// A pattern with the argument's `$key`.
    pub key: &'static str,
    /// The pattern for a string, if it differs. Otherwise only the schema tells `1` from `"1"`.
    pub string_key: Option<&'static str>,
    /// Another pattern that models are known to write in place of `key`.
    pub loose_key: Option<&'static str>,
    pub padding: &'static str,
    pub end: &'static str,
}

/// The parts that a row leaves out.
const EMPTY: CallSyntax = CallSyntax {
    name: "",
    signs: &[],
    triggers: &[],
    only_at_start: false,
    opening: &[""],
    head: &[""],
    arguments: Arguments::Json,
    tail: &[""],
    separator: &[""],
    closing: &[""],
};

/// A JSON list of objects, each with a function's name and its arguments.
const LIST: CallSyntax = CallSyntax {
    opening: &["[", ""],
    head: &[r#"{"name": "$name", "arguments": "#],
    tail: &["}", r#", "id": "$id"}"#],
    separator: &[", ", ""],
    closing: &["]"],
    ..EMPTY
};

/// Also what a model is asked for if its template has no syntax that we know.
pub const HERMES: CallSyntax = CallSyntax {
    name: "Hermes",
    signs: &["</tool_call>"],
    triggers: &["<tool_call>"],
    opening: &["\n", "["],
    separator: &["\n</tool_call>\n<tool_call>\n", ",", ""],
    closing: &["\n</tool_call>", "] </tool_call>", "]"],
    ..LIST
};

/// A call is a message to a function, so `reply/harmony.rs` reads its head.
pub const HARMONY: CallSyntax = CallSyntax {
    name: "Harmony",
    signs: &["<|channel|>", "<|message|>"],
    head: &["<|channel|>commentary to=functions.$name <|constrain|>json<|message|>"],
    separator: &["<|end|><|start|>assistant"],
    ..EMPTY
};

/// Each call is a message of its own, whose header `reply/harmony.rs` reads.
pub const MUSE: CallSyntax = CallSyntax {
    name: "Muse",
    signs: &["<atem:function_calls>", "<|message|>"],
    triggers: &["<atem:function_calls>"],
    opening: &["\n"],
    head: &["<atem:invoke name=\"$name\">\n"],
    arguments: Arguments::Tagged(Tags {
        key: r#"<atem:parameter name="$key">"#,
        string_key: None,
        loose_key: None,
        padding: "",
        end: "</atem:parameter>",
    }),
    tail: &["</atem:invoke>"],
    separator: &[
        "\n",
        "\n</atem:function_calls><|eom|><|start|>assistant to=$id<|message|><atem:function_calls>",
    ],
    closing: &["\n</atem:function_calls>"],
    ..EMPTY
};

const XML_TAGS: Tags = Tags {
    key: "<parameter=$key>",
    string_key: None,
    loose_key: None,
    padding: "\n",
    end: "</parameter>",
};

const QWEN_XML: CallSyntax = CallSyntax {
    name: "Qwen XML",
    signs: &["<function=", "<parameter="],
    // Qwen3-Coder often leaves out the outer tag.
    triggers: &["<tool_call>", "<function="],
    opening: &["\n"],
    head: &["<function=$name>\n"],
    arguments: Arguments::Tagged(XML_TAGS),
    tail: &["</function>"],
    separator: &["\n</tool_call>\n<tool_call>\n", ""],
    closing: &["\n</tool_call>"],
    ..EMPTY
};

const DSML: CallSyntax = CallSyntax {
    name: "DeepSeek V4",
    signs: &["｜DSML｜"],
    triggers: &["<｜DSML｜tool_calls>"],
    opening: &["\n"],
    head: &["<｜DSML｜invoke name=\"$name\">\n"],
    arguments: Arguments::Tagged(Tags {
        key: r#"<｜DSML｜parameter name="$key" string="false">"#,
        string_key: Some(r#"<｜DSML｜parameter name="$key" string="true">"#),
        loose_key: None,
        padding: "",
        end: "</｜DSML｜parameter>",
    }),
    tail: &["</｜DSML｜invoke>"],
    separator: &["\n"],
    closing: &["\n</｜DSML｜tool_calls>"],
    ..EMPTY
};

const DEEPSEEK: CallSyntax = CallSyntax {
    name: "DeepSeek V3.1",
    signs: &["<｜tool▁sep｜>"],
    triggers: &["<｜tool▁calls▁begin｜>"],
    head: &["<｜tool▁call▁begin｜>$name<｜tool▁sep｜>"],
    tail: &["<｜tool▁call▁end｜>"],
    closing: &["<｜tool▁calls▁end｜>"],
    ..EMPTY
};

const MISTRAL: CallSyntax = CallSyntax {
    name: "Mistral 3",
    signs: &["[TOOL_CALLS]", "[ARGS]"],
    triggers: &["[TOOL_CALLS]"],
    head: &["$name[ARGS]", "$name[CALL_ID]$id[ARGS]"],
    separator: &["[TOOL_CALLS]"],
    ..EMPTY
};

const LFM: CallSyntax = CallSyntax {
    name: "LFM2",
    signs: &["<|tool_call_start|>"],
    triggers: &["<|tool_call_start|>"],
    opening: &["[", ""],
    head: &["$name"],
    arguments: Arguments::Python,
    separator: &[", "],
    closing: &["]<|tool_call_end|>", "<|tool_call_end|>", "]"],
    ..EMPTY
};

/// A template has the first syntax whose signs it has.
pub const CALL_SYNTAXES: &[CallSyntax] = &[
    MUSE,
    HARMONY,
    CallSyntax {
        name: "Gemma 4",
        signs: &["<|tool_call>"],
        triggers: &["<|tool_call>"],
        head: &["call:$name", ":$name"],
        arguments: Arguments::Gemma,
        tail: &["<tool_call|>"],
        separator: &["<|tool_call>"],
        ..EMPTY
    },
    CallSyntax {
        name: "Seed",
        signs: &["<seed:tool_call>"],
        triggers: &["<seed:tool_call>"],
        arguments: Arguments::Tagged(Tags { padding: "", ..XML_TAGS }),
        separator: &["\n</seed:tool_call>\n<seed:tool_call>\n", ""],
        closing: &["\n</seed:tool_call>"],
        ..QWEN_XML
    },
    QWEN_XML,
    CallSyntax {
        name: "GLM",
        signs: &["<arg_key>"],
        triggers: &["<tool_call>"],
        head: &["$name\n"],
        arguments: Arguments::Tagged(Tags {
            key: "<arg_key>$key</arg_key>\n<arg_value>",
            string_key: None,
            loose_key: Some("<arg_key>$key</arg_key>"),
            padding: "",
            end: "</arg_value>",
        }),
        tail: &["</tool_call>"],
        separator: &["\n<tool_call>"],
        ..EMPTY
    },
    CallSyntax {
        name: "DeepSeek V3.2",
        signs: &["｜DSML｜", "function_calls"],
        triggers: &["<｜DSML｜function_calls>"],
        closing: &["\n</｜DSML｜function_calls>"],
        ..DSML
    },
    DSML,
    CallSyntax {
        name: "DeepSeek R1",
        signs: &["<｜tool▁sep｜>", "```json"],
        head: &["<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n"],
        tail: &["\n```<｜tool▁call▁end｜>", "``` <｜tool▁call▁end｜>"],
        separator: &["\n"],
        ..DEEPSEEK
    },
    DEEPSEEK,
    CallSyntax {
        name: "MiniMax M2",
        signs: &["<minimax:tool_call>"],
        triggers: &["<minimax:tool_call>"],
        head: &["<invoke name=\"$name\">\n"],
        arguments: Arguments::Tagged(Tags {
            key: r#"<parameter name="$key">"#,
            padding: "",
            ..XML_TAGS
        }),
        tail: &["</invoke>"],
        closing: &["\n</minimax:tool_call>"],
        ..DSML
    },
    CallSyntax {
        name: "Kimi K2",
        signs: &["<|tool_calls_section_begin|>"],
        triggers: &["<|tool_calls_section_begin|>"],
        head: &["<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>"],
        tail: &["<|tool_call_end|>"],
        closing: &["<|tool_calls_section_end|>"],
        ..EMPTY
    },
    CallSyntax {
        name: "Mistral 3.2",
        signs: &["[TOOL_CALLS]", "[CALL_ID]"],
        head: &["$name[CALL_ID]$id[ARGS]", "$name[ARGS]"],
        ..MISTRAL
    },
    MISTRAL,
    CallSyntax {
        name: "Mistral Nemo",
        signs: &["[TOOL_CALLS]"],
        triggers: &["[TOOL_CALLS]"],
        ..LIST
    },
    CallSyntax {
        name: "Llama 3",
        signs: &["<|start_header_id|>", r#""parameters": dictionary"#],
        triggers: &["{"],
        only_at_start: true,
        head: &[r#"{"name": "$name", "parameters": "#],
        tail: &["}"],
        separator: &["; ", ""],
        ..EMPTY
    },
    CallSyntax {
        name: "Functionary 3.1",
        signs: &["<function="],
        triggers: &["<function="],
        head: &["<function=$name>"],
        tail: &["</function>"],
        ..EMPTY
    },
    CallSyntax {
        name: "Granite 3",
        signs: &["<|tool_call|>"],
        triggers: &["<|tool_call|>", "<tool_call>"],
        closing: &["]", "</tool_call>"],
        ..LIST
    },
    LFM,
    // The first templates of LFM2 list the tools, but cannot write a call.
    CallSyntax { signs: &["List of tools: "], ..LFM },
    CallSyntax {
        name: "Command",
        signs: &["<|START_ACTION|>"],
        triggers: &["<|START_ACTION|>"],
        opening: &["[\n    "],
        head: &[r#"{"tool_call_id": "$id", "tool_name": "$name", "parameters": "#],
        separator: &[",\n    "],
        closing: &["\n]<|END_ACTION|>"],
        ..LIST
    },
    CallSyntax {
        name: "Apertus",
        signs: &["<|tools_prefix|>"],
        triggers: &["<|tools_prefix|>"],
        head: &[r#"{"$name": "#],
        closing: &["]<|tools_suffix|>", "]"],
        ..LIST
    },
    CallSyntax {
        name: "Nemotron 2",
        signs: &["<TOOLCALL>"],
        triggers: &["<TOOLCALL>"],
        closing: &["]</TOOLCALL>", "]"],
        ..LIST
    },
    CallSyntax {
        name: "Apriel",
        signs: &["<tool_calls>"],
        triggers: &["<tool_calls>"],
        closing: &["]</tool_calls>", "] </tool_calls>", "</tool_calls>", "]"],
        ..LIST
    },
    HERMES,
];

impl CallSyntax {
    /// Whether a call is one JSON object, whose fields a model may write in any order.
    pub fn is_one_object(&self) -> bool {
        self.head[0].starts_with('{')
    }

    /// Whether `trigger` is the start of the head, so that no opening follows it.
    pub fn head_starts_with(&self, trigger: &str) -> bool {
        self.head[0].starts_with(trigger)
    }

    /// All of its fixed text.
    pub fn texts(&self) -> impl Iterator<Item = &'static str> {
        let of_arguments = match self.arguments {
            Arguments::Json | Arguments::Python => vec![],
            Arguments::Gemma => vec![GEMMA_QUOTE],
            Arguments::Tagged(tags) => vec![tags.key, tags.end],
        };
        let parts =
            [self.triggers, self.opening, self.head, self.tail, self.separator, self.closing];
        parts.into_iter().flatten().copied().chain(of_arguments)
    }
}
