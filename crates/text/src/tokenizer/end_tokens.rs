//! The tokens that end generation whether or not a file declares them. Converters often declare
//! only one of a model's several, so llama.cpp knows them by their spellings, and so do we.

/// The ends of a turn or of a text.
const TEXT_ENDS: &[&str] = &[
    "</s>",
    "<eos>",
    "<EOT>",
    "_<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|call|>",
    "<|calls|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "[e~[",
];

/// What follows a fill-in-the-middle completion: padding, another repository, or another file.
const INFILL_ENDS: &[&str] = &[
    "<|fim_pad|>",
    "<fim-pad>",
    "<fim_pad>",
    "<PAD>",
    "[PAD]",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<REPO>",
    "<reponame>",
    "<|file_sep|>",
    "<|plamo:file_separator|>",
];

/// DeepSeek Coder's end of a turn. llama.cpp stops there only if the file declares it.
pub const DEEPSEEK_TURN_END: &str = "<|EOT|>";

/// The ids at which llama.cpp stops because of their spellings.
pub fn by_spelling(pipeline: &tokenizers::Tokenizer) -> Vec<u32> {
    let has = |spelling| pipeline.token_to_id(spelling).is_some();
    let has_calls = has("<|call|>") || has("<|calls|>");
    let ends = |spelling: &&&str| match **spelling {
        // In the Harmony format it ends one message, and the reply continues.
        "<|end|>" => !(has_calls && (has("<|return|>") || has("<|flush|>"))),
        // In Gemma's vocabularies and two others it is HTML.
        "</s>" => {
            !["<start_of_turn>", "<|tool_response>", "<|plamo:eos|>", "<rfl:parameter name=\""]
                .into_iter()
                .any(has)
        }
        _ => true,
    };
    let spellings = TEXT_ENDS.iter().chain(INFILL_ENDS).filter(ends);
    spellings.filter_map(|spelling| pipeline.token_to_id(spelling)).collect()
}
