//! The sampling flags that `run` and `serve` share. They have llama.cpp's names.

use quantmill::GenerateOptions;

/// The window that llama.cpp gives `--repeat-penalty`.
const REPEAT_PENALTY_WINDOW: i64 = 64;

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
    /// Puts the settings that were given in place of those in `options`.
    pub fn apply(&self, options: &mut GenerateOptions) {
        for (given, setting) in [
            (self.temp, &mut options.temperature),
            (self.top_p, &mut options.top_p),
            (self.min_p, &mut options.min_p),
            (self.presence_penalty, &mut options.presence_penalty),
            (self.frequency_penalty, &mut options.frequency_penalty),
            (self.repeat_penalty, &mut options.repetition_penalty),
            (self.dry_multiplier, &mut options.dry_multiplier),
            (self.dry_base, &mut options.dry_base),
        ] {
            *setting = given.unwrap_or(*setting);
        }
        options.top_k = self.top_k.unwrap_or(options.top_k);
        options.dry_allowed_length = self.dry_allowed_length.unwrap_or(options.dry_allowed_length);

        // A negative count is the whole context.
        let window = |last_n: i64| last_n.try_into().unwrap_or(usize::MAX);
        let last_n = self.repeat_last_n.or(self.repeat_penalty.map(|_| REPEAT_PENALTY_WINDOW));
        options.repetition_window = last_n.map(window).or(options.repetition_window);
        options.dry_window = self.dry_penalty_last_n.map(window).or(options.dry_window);
        if !self.dry_sequence_breaker.is_empty() {
            let breakers = self.dry_sequence_breaker.iter().filter(|&text| text != "none");
            options.dry_breakers = breakers.map(|text| text.replace("\\n", "\n")).collect();
        }
    }
}
