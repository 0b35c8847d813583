//! Operators against values computed by Huawei's reference functions.

use acl_cpu::Profile;
use ascend_llm::acl::{Case, Error, Stream};

use crate::common;

#[test]
fn every_unquantised_vector_passes_on_the_cpu_device() {
    for strict in [true, false] {
        let device = common::cpu_device(common::strict_options().profile(Profile::Current).strict(strict));
        let stream = Stream::new(&device).unwrap();
        let (mut ran, mut failures) = (0, Vec::new());
        for entry in std::fs::read_dir(common::repository_path("test-data/vectors")).unwrap() {
            let entry = entry.unwrap();
            let name = entry.file_name().into_string().unwrap();
            if name.ends_with(".safetensors") && !name.contains("quant") {
                ran += 1;
                failures.extend(
                    Case::read(entry.path()).and_then(|case| case.check(&stream)).err().map(|e| format!("{name}: {e}")),
                );
            }
        }
        assert!(failures.is_empty(), "{}", failures.join("\n"));
        assert_eq!(ran, 57);
    }
}

#[test]
fn a_wrong_expectation_is_a_mismatch() {
    let device = common::device();
    let mut bytes = std::fs::read(common::repository_path("test-data/vectors/aclnnSilu.bf16.safetensors")).unwrap();
    let middle_of_last_tensor = bytes.len() - 400..bytes.len() - 200;
    bytes[middle_of_last_tensor].fill(0x41);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let error = Case::read(&file).unwrap().check(&Stream::new(&device).unwrap()).unwrap_err();
    assert!(matches!(error, Error::Mismatch(_)), "{error}");
}
