//! Encoding and streamed decoding, checked against the `tokenizers` crate's own whole-text decoding.

use ascend_llm::checkpoint::Tokenizer;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::checkpoint_fixture::{Folder, assert_refused};

fn added(id: u32, text: &str, special: bool) -> Value {
    json!({
        "id": id, "content": text, "special": special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

fn vocabulary(tokens: impl IntoIterator<Item = String>) -> Map<String, Value> {
    tokens.into_iter().zip(0..).map(|(token, id)| (token, json!(id))).collect()
}

/// As Qwen's: a token for each byte, two that span bytes of a character, one special and one not.
fn byte_level() -> Value {
    let mut alphabet: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    alphabet.sort();
    let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    json!({
        "model": {"type": "BPE", "vocab": vocabulary(alphabet.into_iter().chain(["Ġä½".into(), "łå¥".into()])), "merges": []},
        "added_tokens": [added(258, "<|end|>", true), added(259, "<think>", false)],
        "pre_tokenizer": level, "decoder": level,
    })
}

/// As Llama 2's, with settings left over from training.
fn sentencepiece() -> Value {
    let words = ["<s>", "▁", "a", "▁a"].map(String::from);
    let first = json!({"Sequence": {"id": "A", "type_id": 0}});
    json!({
        "model": {
            "type": "BPE", "byte_fallback": true, "merges": [["▁", "a"]],
            "vocab": vocabulary(words.into_iter().chain((0..=255).map(|byte| format!("<0x{byte:02X}>")))),
        },
        "added_tokens": [added(0, "<s>", true)],
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<s>"},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "post_processor": {
            "type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, first], "pair": [first],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
    })
}

fn load(json: &Value) -> (Tokenizer, tokenizers::Tokenizer) {
    let folder = Folder::new();
    folder.write("tokenizer.json", format!("\u{feff}{json}"));
    (Tokenizer::from_dir(folder.path()).unwrap(), json.to_string().parse().unwrap())
}

fn pieces(tokenizer: &Tokenizer, ids: &[u32]) -> Vec<String> {
    let mut decoder = tokenizer.decoder();
    let mut pieces: Vec<_> = ids.iter().map(|&id| decoder.push(id).unwrap()).collect();
    pieces.push(decoder.finish());
    pieces
}

fn runner() -> TestRunner {
    TestRunner::new(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })
}

#[test]
fn any_ids_stream_to_the_reference_text() {
    let (ours, reference) = load(&byte_level());
    let check = |ids: Vec<u32>| {
        let expected = reference.decode(&ids, true).unwrap();
        prop_assert_eq!(&pieces(&ours, &ids).concat(), &expected);
        prop_assert_eq!(ours.decode(&ids).unwrap(), expected);
        Ok(())
    };
    runner().run(&prop::collection::vec(prop_oneof![3 => 0..256u32, 1 => 256..263u32], 0..40), check).unwrap();
}

#[test]
fn sentencepiece_text_streams_to_the_reference_text() {
    let (ours, reference) = load(&sentencepiece());
    let check = |text: String| {
        let ids = ours.encode(&text).unwrap();
        prop_assert_eq!(pieces(&ours, &ids).concat(), reference.decode(&ids, true).unwrap());
        Ok(())
    };
    runner().run(&"( |a|é|你|🦀|\n|<s>){0,12}", check).unwrap();
}

#[test]
fn a_character_is_held_back_only_until_it_is_whole() {
    let (tokenizer, _) = load(&byte_level());
    let last_byte = tokenizer.encode("好").unwrap()[2];
    assert_eq!(
        pieces(&tokenizer, &[256, 257, u32::MAX, last_byte, 259, 258]),
        [" ", "你", "", "好", "<think>", "", ""]
    );
    assert_eq!(pieces(&tokenizer, &[256]), [" ", "\u{fffd}"]);
    assert_eq!(pieces(&tokenizer, &[last_byte]), ["\u{fffd}", ""]);
    assert_eq!(tokenizer.token_bytes(256), b" \xe4\xbd");
    assert_eq!((tokenizer.token_bytes(258), tokenizer.is_special(258)), (&b"<|end|>"[..], true));
    assert_eq!((tokenizer.vocab_size(), tokenizer.token_bytes(260)), (260, &[][..]));
}

#[test]
fn only_a_plain_prompt_gains_an_opening_token_and_none_is_cut_or_padded() {
    let (tokenizer, _) = load(&sentencepiece());
    assert_eq!(tokenizer.encode("a a a").unwrap(), [0, 3, 3, 3]);
    assert_eq!(tokenizer.encode_chat("a a a").unwrap(), [3, 3, 3]);
}

/// The ids are those of transformers 4, which rebuilds the post-processor from these keys.
#[test]
fn the_settings_say_what_goes_around_a_plain_prompt() {
    let mut bare = sentencepiece();
    bare["post_processor"] = Value::Null;
    for (tokenizer, mut settings, expected) in [
        (&bare, json!({}), &[3][..]),
        (&bare, json!({"add_bos_token": true}), &[0, 3]),
        (&bare, json!({"add_bos_token": true, "bos_token": null}), &[3]),
        (&sentencepiece(), json!({"add_bos_token": true}), &[0, 3]),
        (&sentencepiece(), json!({"add_bos_token": false}), &[3]),
        (&sentencepiece(), json!({"add_bos_token": false, "tokenizer_class": "PreTrainedTokenizerFast"}), &[0, 3]),
        (&sentencepiece(), json!({"add_eos_token": true, "eos_token": "</s>"}), &[0, 3, 260]),
    ] {
        let folder = Folder::new();
        settings.as_object_mut().unwrap().entry("bos_token").or_insert(json!({"content": "<s>"}));
        folder.write_json("tokenizer.json", tokenizer);
        folder.write_json("tokenizer_config.json", &settings);
        let tokenizer = Tokenizer::from_dir(folder.path()).unwrap();
        assert_eq!(tokenizer.encode("a").unwrap(), expected, "{settings}");
        assert_eq!(tokenizer.encode_chat("a").unwrap(), [3]);
    }
}

#[test]
fn white_space_too_long_to_split_is_refused() {
    let (tokenizer, _) = load(&byte_level());
    for run in [" ", "\n\t", "\u{3000}"] {
        let text = format!("a{}b", run.repeat(900_001));
        assert_refused(tokenizer.encode(&text), &["white space", "900000"]);
        assert_refused(tokenizer.encode_chat(&text), &["white space"]);
    }
}

#[test]
fn a_continuation_keeps_its_first_space() {
    let (tokenizer, _) = load(&sentencepiece());
    assert_eq!(tokenizer.decoder_after(&[0]).push(3).unwrap(), "a");
    assert_eq!(tokenizer.decoder_after(&[0, 3]).push(3).unwrap(), " a");
}

#[test]
fn the_settings_can_add_tokens() {
    let folder = Folder::new();
    folder.write_json("tokenizer.json", &byte_level());
    let settings = json!({"added_tokens_decoder": {"260": added(260, "<tool>", false)}, "eos_token": "<eos>"});
    folder.write_json("tokenizer_config.json", &settings);
    let tokenizer = Tokenizer::from_dir(folder.path()).unwrap();
    assert_eq!(tokenizer.encode("<tool><eos>").unwrap(), [260, 261]);
    assert_eq!(tokenizer.decode(&[260, 261]).unwrap(), "<tool>");
}

#[test]
fn unusable_tokenizers_are_explained() {
    let (mut word_piece, mut huge_id) = (byte_level(), byte_level());
    word_piece["decoder"] = json!({"type": "WordPiece", "prefix": "##", "cleanup": true});
    huge_id["model"]["vocab"]["big"] = json!(4_000_000_000u32);
    for (content, problem) in [
        (word_piece.to_string(), "WordPiece"),
        (huge_id.to_string(), "4000000000"),
        (byte_level().to_string()[..50].into(), "is not a valid tokenizer"),
        ("version https://git-lfs.github.com/spec/v1\n".into(), "Git LFS pointer"),
    ] {
        let folder = Folder::new();
        folder.write("tokenizer.json", content);
        assert_refused(Tokenizer::from_dir(folder.path()), &["tokenizer.json", problem]);
    }
}
