//! The responses that later requests may continue, in memory and within a budget.
//!
//! A client finds only its own. When the budget is spent, the client that holds the most loses its
//! oldest, so one client cannot flush out the others.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use quantmill_engine::CacheScope;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::error::{Error, Result};
use crate::log::ID_LENGTH;

/// About what an item costs beyond its JSON: a pointer, a length and the allocator's header.
const ITEM_OVERHEAD: usize = 32;

pub struct Store {
    budget: usize,
    shelves: Mutex<HashMap<CacheScope, Shelf>>,
}

/// One client's responses, oldest first.
#[derive(Default)]
struct Shelf {
    responses: VecDeque<Arc<Stored>>,
    bytes: usize,
}

/// A response with its whole conversation, so that it outlives those that it continues.
pub struct Stored {
    pub id: String,
    pub input: Vec<Box<RawValue>>,
    pub output: Vec<Box<RawValue>>,
    /// The response as the client got it.
    pub json: String,
}

pub fn raw(value: &Value) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).unwrap_or_default()
}

pub fn response_id(request_id: &str) -> String {
    format!("resp_{request_id}")
}

/// An item's id says where it is, so the store needs no index of items.
pub fn item_id(prefix: &str, request_id: &str, index: usize) -> String {
    format!("{prefix}_{request_id}{index}")
}

impl Stored {
    pub fn items(&self) -> impl Iterator<Item = &RawValue> {
        self.input.iter().chain(&self.output).map(|item| &**item)
    }

    fn bytes(&self) -> usize {
        self.json.len() + self.items().map(|item| item.get().len() + ITEM_OVERHEAD).sum::<usize>()
    }
}

impl Shelf {
    fn position(&self, id: &str) -> Option<usize> {
        self.responses.iter().rposition(|stored| stored.id == id)
    }

    fn remove(&mut self, position: usize) {
        self.bytes -= self.responses.remove(position).map_or(0, |stored| stored.bytes());
    }
}

fn missing(what: &str, id: &str) -> Error {
    let message = format!("no {what} {id:?} is stored; it may have been dropped to make room");
    Error::new(StatusCode::NOT_FOUND, message)
}

impl Store {
    pub fn new(budget: usize) -> Self {
        Self { budget, shelves: Mutex::default() }
    }

    fn shelves(&self) -> MutexGuard<'_, HashMap<CacheScope, Shelf>> {
        self.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn insert(&self, scope: CacheScope, stored: Stored) {
        let mut shelves = self.shelves();
        let shelf = shelves.entry(scope).or_default();
        shelf.bytes += stored.bytes();
        shelf.responses.push_back(Arc::new(stored));
        while shelves.values().map(|shelf| shelf.bytes).sum::<usize>() > self.budget
            && let Some(fullest) = shelves.values_mut().max_by_key(|shelf| shelf.bytes)
        {
            fullest.remove(0);
        }
        shelves.retain(|_, shelf| !shelf.responses.is_empty());
    }

    pub fn get(&self, scope: CacheScope, id: &str) -> Result<Arc<Stored>> {
        let find = |shelf: &Shelf| Some(shelf.responses[shelf.position(id)?].clone());
        self.shelves().get(&scope).and_then(find).ok_or_else(|| missing("response", id))
    }

    pub fn remove(&self, scope: CacheScope, id: &str) -> Result<()> {
        let remove = |shelf: &mut Shelf| shelf.position(id).map(|position| shelf.remove(position));
        self.shelves().get_mut(&scope).and_then(remove).ok_or_else(|| missing("response", id))
    }

    /// An item of a stored response's output.
    pub fn item(&self, scope: CacheScope, id: &str) -> Result<Box<RawValue>> {
        let find = || {
            let (request_id, index) = id.split_once('_')?.1.split_at_checked(ID_LENGTH)?;
            let stored = self.get(scope, &response_id(request_id)).ok()?;
            stored.output.get(index.parse::<usize>().ok()?).cloned()
        };
        find().ok_or_else(|| missing("item", id))
    }
}
