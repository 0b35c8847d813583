//! Operators against values computed by Huawei's reference functions.

use acl_cpu::Profile;
use ascend_llm::acl::{Case, Error, Stream};
use ascend_llm::doctor::{Doctor, Outcome};

use crate::common;

#[test]
fn every_vector_passes_on_the_cpu_device() {
    for strict in [true, false] {
        let device = common::cpu_device(common::strict_options().profile(Profile::Current).strict(strict));
        let stream = Stream::new(&device).unwrap();
        let (mut ran, mut failures) = (0, Vec::new());
        for entry in std::fs::read_dir(common::repository_path("test-data/vectors")).unwrap() {
            let entry = entry.unwrap();
            let name = entry.file_name().into_string().unwrap();
            if name.ends_with(".safetensors") {
                ran += 1;
                failures.extend(
                    Case::read(entry.path()).and_then(|case| case.check(&stream)).err().map(|e| format!("{name}: {e}")),
                );
            }
        }
        assert!(failures.is_empty(), "{}", failures.join("\n"));
        assert_eq!(ran, 104);
    }
}

/// On a card too, where a release may lack operators, or refuse other calls than we believe.
#[test]
fn every_vector_that_the_named_device_runs_gives_the_expected_values() {
    let device = common::device();
    let report = Doctor::new().cases(common::repository_path("test-data/vectors")).run_on(&device);
    let computed = report.checks.iter().filter(|check| !check.name.contains(".refuses-"));
    let failed: Vec<_> = computed.filter(|check| check.outcome == Outcome::Failed).collect();
    assert!(failed.is_empty(), "{failed:#?}");
    assert!(report.checks.iter().filter(|check| check.rel_l2.is_some()).count() >= 35, "{report}");
}

#[test]
fn a_saved_case_is_versioned_and_passes_as_its_original() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    for name in ["aclnnNeg.strided-half", "aclnnMoeInitRoutingV2.counts", "aclnnAdd.bf16-alpha-scales-other"] {
        let original = Case::read(common::repository_path(&format!("test-data/vectors/{name}.safetensors"))).unwrap();
        original.save(&file).unwrap();
        assert_eq!(Case::read(&file).unwrap().check(&stream).unwrap(), original.check(&stream).unwrap());
    }
    let mut bytes = std::fs::read(&file).unwrap();
    let version = br#""version":"1""#;
    let at = bytes.windows(version.len()).position(|window| window == version).unwrap();
    bytes[at + version.len() - 2] = b'2';
    std::fs::write(&file, bytes).unwrap();
    assert!(Case::read(&file).unwrap_err().to_string().contains("format version 2"));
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
