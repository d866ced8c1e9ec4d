//! `/metrics`, in Prometheus's text format. Metrics that vLLM also has use its names, which
//! gateways and dashboards look for.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;
use quantmill_engine::SchedulerStats;
use quantmill_graph::PAGE_TOKENS;

/// The upper bounds of the latency histograms' buckets, in seconds.
const BUCKETS: [f64; 15] =
    [0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];

#[derive(Default)]
pub struct Metrics(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    prompt_tokens: usize,
    cached_tokens: usize,
    first_tokens: Histogram,
    later_tokens: Histogram,
    responses: BTreeMap<u16, u64>,
}

#[derive(Default)]
struct Histogram {
    /// For each bucket, the number of observations up to its bound.
    cumulative: [u64; BUCKETS.len()],
    count: u64,
    seconds: f64,
}

impl Histogram {
    fn add(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.count += 1;
        self.seconds += seconds;
        let first = BUCKETS.partition_point(|&bound| bound < seconds);
        self.cumulative[first..].iter_mut().for_each(|count| *count += 1);
    }
}

impl Metrics {
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn prompt(&self, prompt_tokens: usize, cached_tokens: usize) {
        let mut counts = self.counts();
        counts.prompt_tokens += prompt_tokens;
        counts.cached_tokens += cached_tokens;
    }

    pub fn first_token(&self, wait: Duration) {
        self.counts().first_tokens.add(wait);
    }

    pub fn later_token(&self, wait: Duration) {
        self.counts().later_tokens.add(wait);
    }

    pub fn response(&self, status: StatusCode) {
        *self.counts().responses.entry(status.as_u16()).or_default() += 1;
    }

    /// Whatever holds one of the `places_taken` and is not running counts as waiting, even if the
    /// engine has not seen it yet. The two gauges then add up to what a 429 is decided by.
    pub fn text(&self, model: &str, stats: SchedulerStats, places_taken: usize) -> String {
        let SchedulerStats {
            running, held_pages, pages, preemptions, verifications, drafts, ..
        } = stats;
        let waiting = places_taken.saturating_sub(running);
        let model = model.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let (counts, mut out) = (self.counts(), Exposition { model, text: String::new() });
        let usage = held_pages as f64 / pages as f64;
        let generated = counts.first_tokens.count + counts.later_tokens.count;
        let plain: [(&str, &str, &dyn Display); 10] = [
            ("vllm:num_requests_running", "Completions that are running", &running),
            ("vllm:num_requests_waiting", "Completions in the queue", &waiting),
            ("vllm:kv_cache_usage_perc", "The share of KV cache pages in use, from 0 to 1", &usage),
            ("vllm:num_preemptions_total", "Completions that were preempted", &preemptions),
            ("vllm:prompt_tokens_total", "Prompt tokens", &counts.prompt_tokens),
            (
                "vllm:prefix_cache_hits_total",
                "Prompt tokens found in the prefix cache",
                &counts.cached_tokens,
            ),
            ("vllm:generation_tokens_total", "Tokens generated", &generated),
            ("vllm:spec_decode_num_drafts_total", "Runs of drafts verified", &verifications),
            ("vllm:spec_decode_num_draft_tokens_total", "Tokens drafted", &drafts.drafted),
            ("vllm:spec_decode_num_accepted_tokens_total", "Drafts accepted", &drafts.accepted),
        ];
        for (name, help, value) in plain {
            out.family(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
            out.sample(name, "", value);
        }
        let name = "vllm:cache_config_info";
        out.family(name, "gauge", "The tokens in a page, and the count of pages");
        out.sample(name, &format!(r#",block_size="{PAGE_TOKENS}",num_gpu_blocks="{}""#, pages), 1);
        out.histogram("vllm:time_to_first_token_seconds", "From arrival", &counts.first_tokens);
        out.histogram("vllm:inter_token_latency_seconds", "Between tokens", &counts.later_tokens);
        let name = "quantmill_responses_total";
        out.family(name, "counter", "HTTP responses");
        for (status, count) in &counts.responses {
            out.sample(name, &format!(r#",status="{status}""#), count);
        }
        out.text
    }
}

struct Exposition {
    model: String,
    text: String,
}

impl Exposition {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        self.text += &format!("# HELP {name} {help}.\n# TYPE {name} {kind}\n");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        self.text += &format!("{name}{{model_name=\"{}\"{labels}}} {value}\n", self.model);
    }

    fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        self.family(name, "histogram", help);
        let bounds = BUCKETS.iter().map(f64::to_string).zip(histogram.cumulative);
        for (bound, count) in bounds.chain([("+Inf".into(), histogram.count)]) {
            self.sample(&format!("{name}_bucket"), &format!(r#",le="{bound}""#), count);
        }
        self.sample(&format!("{name}_sum"), "", histogram.seconds);
        self.sample(&format!("{name}_count"), "", histogram.count);
    }
}
