//! The tokens that a checkpoint's configuration files add to `tokenizer.json`, in the order in
//! which transformers gives them ids.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::class::Class;
use super::damaged;
use crate::Result;

/// The names that transformers knows, in its order. Others that end in `_token` follow them.
pub const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

#[derive(Default)]
pub struct AddedTokens {
    /// The tokens that are listed with an id. The id only decides their order.
    numbered: BTreeMap<u64, AddedToken>,
    /// `bos_token`, `eos_token` and other named tokens.
    named: Vec<(String, AddedToken)>,
    /// Further special tokens.
    extra: Vec<AddedToken>,
}

impl AddedTokens {
    /// Reads the added tokens of tokenizer_config.json.
    pub fn of(config: &Map<String, Value>) -> Result<Self> {
        let mut tokens = Self::default();
        let numbered = config.get("added_tokens_decoder").and_then(Value::as_object);
        for (id, entry) in numbered.into_iter().flatten() {
            let wrong = || damaged(format!("entry `{id}` of added_tokens_decoder is no token"));
            let id = id.parse().map_err(|_| wrong())?;
            tokens.numbered.insert(id, token(entry, entry["special"] == true).ok_or_else(wrong)?);
        }

        let standard = STANDARD_NAMES.iter().filter_map(|&name| config.get_key_value(name));
        let own = config.iter().filter(|(name, _)| {
            name.ends_with("_token") && !STANDARD_NAMES.contains(&name.as_str())
        });
        // `extra_special_tokens` is a list, or a map of further names.
        let extra = config.get("extra_special_tokens");
        let named =
            standard.chain(own).chain(extra.and_then(Value::as_object).into_iter().flatten());
        tokens.named.extend(named.filter_map(|(name, it)| Some((name.clone(), token(it, true)?))));
        let lists = [extra, config.get("additional_special_tokens")];
        let list = lists.into_iter().filter_map(|list| list?.as_array()).find(|it| !it.is_empty());
        tokens.extra.extend(list.into_iter().flatten().filter_map(|entry| token(entry, true)));
        Ok(tokens)
    }

    /// Reads added_tokens.json, skipping ids that are already added tokens in `tokenizer.json`.
    pub fn read_legacy(&mut self, ids: &Value, pipeline: &tokenizers::Tokenizer) {
        let present = pipeline.get_added_vocabulary().get_added_tokens_decoder();
        for (spelling, id) in ids.as_object().into_iter().flatten() {
            if let Some(id) = id.as_u64().filter(|&id| !present.contains_key(&(id as u32))) {
                let special = self.special().any(|token| token.content == *spelling);
                self.numbered.insert(id, AddedToken::from(spelling, special));
            }
        }
    }

    /// The spelling of each named token.
    pub fn names(&self) -> BTreeMap<String, String> {
        self.named.iter().map(|(name, token)| (name.clone(), token.content.clone())).collect()
    }

    /// Adds the tokens to `pipeline`, except those whose id would be beyond an embedding of `rows`
    /// rows. The model could not read such an id, so those spellings stay text.
    pub fn add_to(
        &self,
        pipeline: &mut tokenizers::Tokenizer,
        class: Class,
        rows: Option<u64>,
    ) -> Result<()> {
        let present = pipeline.get_added_tokens_decoder();
        let mut known: HashMap<&str, &AddedToken> =
            present.values().chain(self.numbered.values()).map(|it| (&*it.content, it)).collect();
        let mut tokens: Vec<_> = self.numbered.values().cloned().collect();
        for (index, token) in self.special().enumerate() {
            let earlier = *known.entry(&token.content).or_insert(token);
            tokens.push(match class {
                Class::Qwen2 => AddedToken::from(&token.content, true),
                _ => earlier.clone().special(earlier.special || index < self.named.len()),
            });
        }

        let after_added = present.keys().max().map_or(0, |&id| u64::from(id) + 1);
        let first_free = after_added.max(pipeline.get_vocab_size(false) as u64);
        let mut new_ids = HashMap::new();
        tokens.retain(|token| {
            let next = first_free + new_ids.len() as u64;
            pipeline.token_to_id(&token.content).is_some()
                || *new_ids.entry(token.content.clone()).or_insert(next) < rows.unwrap_or(u64::MAX)
        });
        pipeline.add_tokens(tokens).map(drop).map_err(damaged)
    }

    fn special(&self) -> impl Iterator<Item = &AddedToken> {
        self.named.iter().map(|(_, token)| token).chain(&self.extra)
    }
}

/// A token that is given as its spelling, or as an object with flags.
fn token(entry: &Value, special: bool) -> Option<AddedToken> {
    let token = AddedToken::from(entry.as_str().or(entry["content"].as_str())?, special);
    let flag = |name: &str| entry[name] == true;
    let token = token.normalized(entry["normalized"].as_bool().unwrap_or(!special));
    Some(token.lstrip(flag("lstrip")).rstrip(flag("rstrip")).single_word(flag("single_word")))
}
