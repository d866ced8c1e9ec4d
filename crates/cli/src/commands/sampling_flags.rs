//! The sampling flags that `run` and `serve` share. They have llama.cpp's names.

use quantmill::internal::engine::SamplingOptions;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (a flag that is not given takes the model's own default)")]
pub struct SamplingFlags {
    /// The temperature; 0 always takes the likeliest token
    #[arg(long, alias = "temperature", value_name = "T")]
    temp: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Keep the fewest tokens that have this much probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep tokens with at least this fraction of the likeliest one's probability
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Subtract this from the logit of each token that has been generated
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Subtract this from a token's logit for each time that it has been generated
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// The repetition penalty on recent tokens; 1 is none
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// How many tokens are recent; -1 is all [default: 64 with --repeat-penalty]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    repeat_last_n: Option<i64>,
    /// The DRY penalty on a token that would continue a repeated run; 0 is none
    #[arg(long, value_name = "X")]
    dry_multiplier: Option<f32>,
    /// The factor on that penalty for each further token of the run [default: 1.75]
    #[arg(long, value_name = "X")]
    dry_base: Option<f32>,
    /// The longest run that DRY lets repeat [default: 2]
    #[arg(long, value_name = "N")]
    dry_allowed_length: Option<usize>,
    /// How many of the last tokens DRY searches [default: -1, which is all]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    dry_penalty_last_n: Option<i64>,
    /// Text that ends a run, or `none`; may be given several times [default: \n : " *]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    dry_sequence_breaker: Vec<String>,
}

impl SamplingFlags {
    /// The settings that were given.
    pub fn options(&self) -> SamplingOptions {
        let window = self.repeat_last_n.map(SamplingOptions::window);
        let breakers = self.dry_sequence_breaker.iter().filter(|&text| text != "none");
        let breakers = breakers.map(|text| text.replace("\\n", "\n"));
        SamplingOptions {
            temperature: self.temp,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            repetition_penalty: self.repeat_penalty,
            repetition_window: window
                .or(self.repeat_penalty.map(|_| SamplingOptions::REPEAT_PENALTY_WINDOW)),
            dry_multiplier: self.dry_multiplier,
            dry_base: self.dry_base,
            dry_allowed_length: self.dry_allowed_length,
            dry_window: self.dry_penalty_last_n.map(SamplingOptions::window),
            dry_breakers: (!self.dry_sequence_breaker.is_empty()).then(|| breakers.collect()),
        }
    }
}
