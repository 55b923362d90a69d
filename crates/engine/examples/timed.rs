//! Prints the seconds that the library takes for one job of `scripts/feature_table.py`, which arrives on standard input.

use std::error::Error;
use std::sync::mpsc;
use std::time::Instant;

use assay_llm::{Constraint, Conversation, Drafts, Message, Model, ModelFiles, Options, Request, Sampling, Watch};
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
struct Job {
    feature: String,
    model: String,
    text: String,
    turns: Vec<String>,
    tokens: usize,
    penalty: f32,
    schema: Option<Value>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let job: Job = serde_json::from_reader(std::io::stdin().lock())?;
    let mut start = Instant::now();
    let files = ModelFiles::open(&job.model, &Watch::default())?;
    if job.feature != "pull" {
        let model = Model::from_files(&files, Options { drafts: Drafts::Off, ..Options::default() })?;
        if job.feature != "load" {
            start = Instant::now();
        }
        run(&model, job)?;
    }
    println!("{}", start.elapsed().as_secs_f64());
    Ok(())
}

fn run(model: &Model, job: Job) -> assay_llm::Result<()> {
    match job.feature.as_str() {
        "tokenize" => drop(model.tokenizer()?.encode(&job.text)?),
        "template" => {
            let roles = [Message::user, Message::assistant].into_iter().cycle();
            let messages: Vec<_> = roles.zip(job.turns).map(|(role, text)| role(text)).collect();
            model.chat()?.prompt(&Conversation::from(messages))?;
        }
        "perplexity" => {
            let prompt = model.tokenizer()?.encode(&job.text)?;
            let request = Request { prompt, max_tokens: Some(0), prompt_logprobs: true, ..Request::default() };
            let (sender, events) = mpsc::channel();
            let _ticket = model.submit(request, move |event| drop(sender.send(event)))?;
            events.into_iter().for_each(drop);
        }
        _ => {
            let sampling = Sampling { repeat_penalty: job.penalty, seed: Some(1), ..Sampling::default() };
            let mut generation = model.complete(&job.text)?.sampling(sampling).max_tokens(job.tokens);
            generation.request.ignore_end = job.schema.is_none();
            generation.request.constraint = job.schema.map(Constraint::JsonSchema);
            generation.wait()?;
        }
    }
    Ok(())
}
