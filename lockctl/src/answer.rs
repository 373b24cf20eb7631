//! What a command has found, in both forms.

use serde_json::Value;

pub struct Answer {
    pub status: u8,
    pub json: Value,
    pub text: String,
}
