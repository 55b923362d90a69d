//! The fixture's weights are noise, so any form in its replies comes from the constraint.

use assay_llm::serde_json::{self, Value, json};
use assay_llm::{Constraint, Error, Finish, Model, Result};

use crate::{TINY, options};

fn reply(model: &Model, constraint: Constraint, seed: u64) -> Result<String> {
    let answer = model.complete("the answer")?.temperature(1.0).seed(seed).constrain(constraint).wait()?;
    assert_eq!(answer.summary.finish, Finish::End);
    Ok(answer.text)
}

#[test]
fn replies_fit_a_schema_a_pattern_and_a_grammar() {
    let model = Model::load_with(TINY, options()).unwrap();
    let schema = json!({
        "type": "object",
        "properties": { "name": { "type": "string", "maxLength": 6 }, "age": { "type": "integer", "minimum": 3, "maximum": 90 } },
        "required": ["name", "age"],
        "additionalProperties": false,
    });
    for seed in 0..20 {
        let text = reply(&model, Constraint::JsonSchema(schema.clone()), seed).unwrap();
        let value: Value = serde_json::from_str(&text).unwrap();
        assert!(
            value["name"].as_str().unwrap().chars().count() <= 6 && (3..=90).contains(&value["age"].as_i64().unwrap())
        );

        let text = reply(&model, Constraint::Regex("[0-9]{2,4}-é".into()), seed).unwrap();
        let digits = text.strip_suffix("-é").unwrap();
        assert!((2..=4).contains(&digits.len()) && digits.parse::<u32>().is_ok());

        let text = reply(&model, Constraint::Lark(r#"start: "a" ("b" | "c") "d"?"#.into()), seed).unwrap();
        assert!(["ab", "ac", "abd", "acd"].contains(&text.as_str()));
    }
}

#[test]
fn a_control_tokens_name_is_spelled_out_as_text() {
    let model = Model::load_with(TINY, options()).unwrap();
    assert_eq!(reply(&model, Constraint::Regex(r"<\|im_end\|>!".into()), 0).unwrap(), "<|im_end|>!");
}

#[test]
fn a_constraint_that_cannot_be_met_is_refused_by_name() {
    let model = Model::load_with(TINY, options()).unwrap();
    let cases = [
        (Constraint::JsonSchema(json!({ "type": "array", "uniqueItems": true })), "uniqueItems"),
        (Constraint::JsonSchema(json!({ "type": "integer", "minimum": 5, "maximum": 3 })), "minimum"),
        (Constraint::JsonSchema(json!({ "$ref": "#/$defs/absent" })), "absent"),
        (Constraint::Regex("(a".into()), "unclosed group"),
        (Constraint::Lark("start: absent".into()), "absent"),
    ];
    for (constraint, cause) in cases {
        let is_lark = matches!(constraint, Constraint::Lark(_));
        let error = reply(&model, constraint, 0).unwrap_err();
        assert_eq!(error.to_string().contains("start:"), is_lark, "{error}");
        assert!(matches!(&error, Error::Constraint(reason) if reason.contains(cause)), "{error}");
    }
}
