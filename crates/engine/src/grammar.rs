//! Constraints, through llguidance.

use std::sync::Arc;

use assay_text::Tokenizer;
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use serde_json::{Value, json};

use crate::{Constraint, Error, Result};

/// Compiles constraints for one vocabulary. Making it takes a moment, so a model does so at its first constraint.
pub struct Grammars(ParserFactory);

/// A constraint, part of the way through a reply.
pub struct Matcher(llguidance::Matcher);

fn failure(error: impl std::fmt::Display) -> Error {
    let text = error.to_string();
    // A schema or a pattern is named in its own terms. The position and the numbered lines are those of the grammar
    // around it, which its author never saw.
    let own = ["failed to compile JSON schema", "invalid regex"].iter().find_map(|start| text.find(start));
    let is_listed = |line: &str| line.split_once(" | ").is_some_and(|(number, _)| number.trim().parse::<u32>().is_ok());
    let lines = text[own.unwrap_or(0)..].trim().lines().take_while(|line| own.is_none() || !is_listed(line));
    Error::Constraint(lines.collect::<Vec<_>>().join("\n"))
}

impl Grammars {
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize) -> Result<Self> {
        let word = |id: u32| {
            let marker = tokenizer.is_control(id).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            marker.into_iter().chain(tokenizer.token_bytes(id).iter().copied()).collect()
        };
        let words: Vec<Vec<u8>> = (0..vocabulary as u32).map(word).collect();
        let ends: Vec<u32> = tokenizer.stop_ids().iter().copied().filter(|&id| (id as usize) < vocabulary).collect();
        let end = *ends.first().ok_or_else(|| failure("the vocabulary has no token that ends a reply"))?;
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, end), &words).with_eos_tokens(&ends);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(failure)?;
        // Verbose errors quote the reply and the whole grammar.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub fn compile(&self, constraint: Constraint) -> Result<Matcher> {
        let grammar = match constraint {
            Constraint::JsonSchema(schema) => TopLevelGrammar::from_json_schema(bound_whitespace(schema)),
            Constraint::Regex(pattern) => TopLevelGrammar::from_regex(&pattern),
            Constraint::Lark(grammar) => TopLevelGrammar::from_lark(grammar),
        };
        let mut matcher = llguidance::Matcher::new(self.0.create_parser(grammar));
        // The first mask finds a grammar that nothing can match, while the caller can still be refused.
        matcher.compute_mask_or_eos().map_err(failure)?;
        Ok(Matcher(matcher))
    }
}

/// A model that wants to say something else can otherwise fill its whole reply with blank space.
fn bound_whitespace(mut schema: Value) -> Value {
    if let Some(keywords) = schema.as_object_mut() {
        keywords.entry("x-guidance").or_insert(json!({ "whitespace_pattern": r" |\n[ \t]{0,40}" }));
    }
    schema
}

impl Matcher {
    /// Sets the logit of each token that cannot come next to negative infinity.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let allowed = self.0.compute_mask_or_eos().map_err(failure)?;
        for (logits, &bits) in logits.chunks_mut(32).zip(allowed.as_slice()) {
            let mut forbidden = !bits & (u32::MAX >> (32 - logits.len()));
            if bits == 0 {
                logits.fill(f32::NEG_INFINITY);
                continue;
            }
            while forbidden != 0 {
                logits[forbidden.trailing_zeros() as usize] = f32::NEG_INFINITY;
                forbidden &= forbidden - 1;
            }
        }
        Ok(())
    }

    pub fn advance(&mut self, token: u32) -> Result<()> {
        if self.is_complete() { Ok(()) } else { self.0.consume_token(token).map_err(failure) }
    }

    pub fn is_complete(&self) -> bool {
        self.0.is_stopped()
    }
}
