//! Parses Envoy's version, and rejects one that is too old.

use std::fmt;

use super::Error;

/// The oldest Envoy that has everything the templates use.
pub const MINIMUM: Release = Release {
    major: 1,
    minor: 39,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release {
    major: u32,
    minor: u32,
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// Returns an error if `version` is older than [`MINIMUM`]. It accepts `1.39.3`, or Envoy's long
/// form `<commit>/1.39.3/Clean/RELEASE/BoringSSL`. Text with no version in it is not considered too
/// old.
pub fn too_old(version: &str) -> Option<Error> {
    let (release, found) = find(version)?;
    (release < MINIMUM).then(|| Error::TooOld {
        found: found.to_owned(),
    })
}

/// Checks that what a program printed for `--version` is the version of a supported Envoy.
pub(super) fn accept(program: &str, output: &str) -> Result<(), Error> {
    match output
        .split_once("version:")
        .filter(|(_, version)| find(version).is_some())
    {
        Some((_, version)) => too_old(version).map_or(Ok(()), Err),
        None => Err(Error::NotEnvoy {
            program: program.to_owned(),
            output: crate::adapters::envoy::log_parser::one_line(output),
        }),
    }
}

fn find(text: &str) -> Option<(Release, &str)> {
    text.split(['/', ' ', '\n']).find_map(|word| {
        let mut numbers = word
            .trim_start_matches('v')
            .split('.')
            .map(|number| number.parse().ok());
        Some((
            Release {
                major: numbers.next()??,
                minor: numbers.next()??,
            },
            word,
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        for version in [
            "1.39.0",
            "1.100.1",
            "2.0.0",
            "6eb0/1.40.0-dev/Clean/RELEASE/BoringSSL",
            "",
        ] {
            assert!(too_old(version).is_none(), "{version}");
        }
        let error = too_old("6eb0/1.9.4/Clean/RELEASE/BoringSSL").unwrap();
        assert!(
            error
                .to_string()
                .starts_with("Envoy 1.9.4 is too old; install 1.39"),
            "{error}"
        );
    }

    #[test]
    fn a_version_in_the_path_of_the_binary_is_not_its_version() {
        assert!(
            accept(
                "envoy",
                "\n/opt/1.20.0/envoy  version: 6eb0/1.39.3/Clean/RELEASE\n"
            )
            .is_ok()
        );
    }

    #[test]
    fn another_program_is_named_as_such() {
        assert!(matches!(
            accept("/bin/true", "true (GNU coreutils) 9.1"),
            Err(Error::NotEnvoy { .. })
        ));
    }
}
