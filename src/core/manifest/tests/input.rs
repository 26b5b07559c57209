//! Tests of files in the forms in which people save them, and of the errors that their mistakes
//! get.

use std::path::Path;

use super::*;

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let clean = "kind: Service\nname: web\nlisten: 80\nversions:\n  v1:\n    image: web:1\n    init: true\n";
    let merged = "x-a: &a {image: other, init: true}\nx-b: &b {init: false}\nkind: Service\nname: web\nlisten: 80\n\
                  versions:\n  v1:\n    image: web:1\n    <<: [*a, *b]\n";
    let variants = [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "  \n"),
        clean.trim_end().to_owned(),
        format!("---\n# nothing\n---\napiVersion: cutover/v1\n{clean}...\n---\n"),
        clean.replace("80", "\"80\"").replace("true", "'yes'"),
        format!("{clean}canary:\nrollout: null\n"),
        merged.to_owned(),
    ];
    for variant in variants {
        assert_eq!(service(&variant), service(clean), "{variant}");
    }
    let utf16: Vec<u8> = format!("\u{feff}{clean}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(
        *ManifestFile::parse(&utf16, "desired.yaml", Path::new("/")).drafts[0].service,
        service(clean)
    );
}

#[test]
fn unquoted_text_stays_as_typed() {
    let web = service(
        "kind: Service\nname: no\ndefault: 1.10\ncontainer: {image: a, env: {A: 010, B: null, C: 1e3}}\nversions:\n  1.10:\n  1.1:\n",
    );
    assert_eq!(
        (web.name.as_str(), web.default.as_str(), web.versions.len()),
        ("no", "1.10", 2)
    );
    let values: Vec<_> = container(&web, "1.10")
        .spec
        .env
        .values()
        .map(Secret::expose)
        .collect();
    assert_eq!(values, ["010", "null", "1e3"]);
}

#[test]
fn an_editing_mistake_is_named() {
    assert_rejected(&WEB.replace("  v1", "\tv1"), ":4:1: a tab");
    assert_rejected(
        &WEB.replace("  v1", "\u{a0}\u{a0}v1"),
        ":4:1: a no-break space",
    );
    assert_rejected(
        &WEB.replace("name: ", "name:\u{a0}"),
        ":2:6: a no-break space",
    );
    assert_rejected(&format!("```yaml\n{WEB}"), ":1:1: a Markdown code fence");
    assert_rejected(
        &format!("{WEB}name: api\n"),
        ":5:1: the key `name` is repeated (it is also on line 2)",
    );
    assert_rejected(&format!("{WEB}\0listen: 80"), "NUL");
    assert_rejected(&format!("{WEB}listen:\n"), ":5:1: a value is missing");
    assert_rejected(&WEB.replace('}', ""), "not valid YAML");
    assert_rejected("# nothing\n---\n", "defines nothing");
    assert_rejected("", "is empty");
    assert_rejected("kind: Ingress\nroutes: []\n", "unknown kind `Ingress`");
}

#[test]
fn a_service_is_not_offered_its_own_name() {
    let api = |number| WEB.replace("name: web", &format!("name: api{number}"));
    assert_rejected(
        &format!("{}dependsOn: [api3]\n---\n{}", api(1), api(2)),
        "did you mean `api2`?",
    );
}

#[test]
fn nodes_is_offered_only_where_it_is_a_key() {
    assert_rejected(
        &format!("{WEB}node: {{role: web}}"),
        "did you mean `nodes`?",
    );
    assert_rejected(&format!("{WEB}placement: {{role: web}}"), "`nodes`");
    assert!(
        !problems(&format!("{WEB}container: {{node: a}}"))[0]
            .to_string()
            .contains("`nodes`")
    );
}

#[test]
fn all_errors_come_at_once_with_their_lines() {
    let text = "kind: Service\nname: web\nprotocol: htpp\nlisten: 99999\ncanery: {v2: 5}\ndefault: v11\n\
                dependsOn: [wbe]\nversions:\n  v1: {imgae: a, replicas: many}\n";
    let problems = problems(text);
    let found: Vec<_> = problems
        .iter()
        .map(|p| {
            (
                p.line.unwrap(),
                p.column.unwrap(),
                p.hint.as_deref().unwrap(),
            )
        })
        .collect();
    let digits = "write plain digits, with no leading zero";
    assert_eq!(
        found,
        [
            (3, 11, "did you mean `http`?"),
            (4, 9, digits),
            (5, 1, "did you mean `canary`?"),
            (6, 10, "did you mean `v1`?"),
            (7, 13, "define it, or correct the name"),
            (9, 8, "did you mean `image`?"),
            (9, 28, digits),
        ]
    );
    assert_eq!(
        anstream::adapter::strip_str(&problems[0].report()).to_string(),
        "error: `htpp` is not a known protocol\n --> desired.yaml:3:11\n  |\n3 | protocol: htpp\n  |           ^\n  = hint: did you mean `http`?"
    );
}

#[test]
fn no_error_shows_a_secret() {
    let cases = [
        "container: {env: {A: hunter2}, replicas: x}",
        "container: {evn: {A: hunter2}}",
        "container: {env: [A=hunter2]}",
        "container: {env: {A=hunter2}}",
        "container: {env: {A:hunter2}}",
        "container: {env: {A:hunter2",
        "container:\n  env: {\n    A:hunter2\n    }",
        "container: {env: {A: x,hunter2}}",
        "container: {env: {A: hunter2, A: hunter2}}",
        "container: {env: {CUTOVER_A: hunter2}}",
        "container:\n  env:\n  A: hunter2",
        "container:\n  env:\n    A=hunter2",
        "container:\n  env:\n    A: \"hunter2",
        "container:\n  env:\n    A: *hunter2",
        "container:\n  env:\n    A: !hunter2",
        "container:\n  env:\n    A: {hunter2}",
        "container:\n  env:\n    A: hunter2: b",
        "container:\n  env:\n\tA: hunter2",
        "container: {logging: {options: {token: hunter2}, driver: []}}",
        "health: {headers: {host: hunter2}}",
        "health: {headers: {a: \"hunter2\\n\"}}",
        "rollout: {notify: [{url: 'ftp://hunter2'}]}",
        "rollout: {notify: [https://example.com/hunter2]}",
        "hosts: ['https://a:hunter2@example.com']",
        "x-env: &env {A: hunter2, B: []}\ncontainer: {env: *env}",
        "listen: x # hunter2",
    ];
    for case in cases {
        let problems = problems(&format!("{WEB}{case}\n"));
        assert!(
            !format!("{problems:?}").contains("hunter2"),
            "{case}: {problems:#?}"
        );
    }
    let excerpt = problems(&format!("{WEB}{}\n", cases[0])).remove(0).excerpt;
    assert_eq!(excerpt.unwrap(), "container: {env: {A: ***}, replicas: x}");
    assert_eq!(
        problems(&format!("{WEB}canery:\n"))[0].excerpt.as_deref(),
        Some("canery:")
    );
}

#[test]
fn control_characters_are_escaped() {
    let problem = problems(&WEB.replace("name: web", "name: \"a\\e[2J\u{202e}\"")).remove(0);
    assert!(
        problem.message.contains("a\\u{1b}[2J\\u{202e}"),
        "{problem}"
    );
    assert!(!problem.excerpt.unwrap().contains('\u{202e}'));
}

#[test]
fn input_past_a_limit_is_rejected() {
    assert_rejected(&"[".repeat(40_000), "nested more than 32");
    assert_rejected(&"- ".repeat(40_000), "nested more than 32");
    assert_rejected(
        &format!("[{}]", "a,".repeat(100_001)),
        "brackets and commas",
    );
    assert_rejected(&"-\n".repeat(250_001), "keys and values");
    let levels = |item: &str| {
        let level = |n: usize| {
            format!(
                "x-{n}: &a{n} [{}]\n",
                item.replace('N', &(n - 1).to_string())
            )
        };
        format!("x-0: &a0 a\n{}", (1..50).map(level).collect::<String>())
    };
    assert_rejected(&levels("*aN, *aN, *aN, *aN"), "passes 64 MiB");
    assert_rejected(&levels("*aN"), "nested more than 32");
    assert_rejected("x-a: &a [*a]", "refers to itself");
    let versions: String = (0..1001)
        .map(|n| format!("  n{n}: {{image: a}}\n"))
        .collect();
    assert_rejected(
        &format!("{WEB}{versions}default: v1\n"),
        "the limit is 1000",
    );
    let unknown: String = (0..1000).map(|n| format!("key{n}: 1\n")).collect();
    assert_eq!(problems(&format!("{WEB}{unknown}")).len(), 201);
}

#[test]
fn a_chain_of_twelve_thousand_services_is_accepted() {
    let link = |n: usize| {
        format!(
            "{}dependsOn: s{}\n---\n",
            WEB.replace("name: web", &format!("name: s{n}")),
            n + 1
        )
    };
    let text =
        (0..12_000).map(link).collect::<String>() + &WEB.replace("name: web", "name: s12000");
    assert_eq!(services_from(&text).unwrap().len(), 12_001);
}

#[test]
fn an_env_file_is_read_as_people_write_it() {
    let text = "\u{feff}# note\r\n\r\nexport A=1\r\nB = two words # note\r\nC='$x \\n #'\r\nD=\"a\\n\\\"b\" # note\r\n\
                E=\"one\r\ntwo\"\r\nF=\r\nG=a#b=c\r\nexported=x\r\nA=2";
    let variables = parse_env_file(text.as_bytes()).unwrap();
    let found: Vec<_> = variables
        .iter()
        .map(|(name, value)| format!("{name}={}", value.expose()))
        .collect();
    assert_eq!(
        found,
        [
            "A=2",
            "B=two words",
            "C=$x \\n #",
            "D=a\n\"b",
            "E=one\ntwo",
            "F=",
            "G=a#b=c",
            "exported=x"
        ]
    );
}

#[test]
fn a_bad_env_file_line_is_named_but_not_shown() {
    let findings =
        parse_env_file(b"hunter2\nA='a'hunter2\nCUTOVER_A=hunter2\nhunter2 x=\nB=\"hunter2\n")
            .unwrap_err();
    assert_eq!(
        findings
            .iter()
            .map(|finding| finding.at.line)
            .collect::<Vec<_>>(),
        [1, 2, 3, 4, 5]
    );
    assert!(!format!("{findings:?}").contains("hunter2"));
}

#[test]
fn a_path_that_could_not_be_stored_is_rejected() {
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt};
    let folder = std::path::Path::new(OsStr::from_bytes(b"/etc/\xff"));
    for keys in [
        "versions: {v1: {discover: {file: list}}}",
        "versions: {v1: {image: a, volumes: ['./a:/a:ro']}}",
        "listen: 80\nbackendApi: {listen: '127.0.0.1:1', tokenFile: token}",
    ] {
        let file = ManifestFile::parse(
            format!("kind: Service\nname: web\n{keys}").as_bytes(),
            "a.yaml",
            folder,
        );
        assert!(
            file.problems_alone("a.yaml")[0]
                .message
                .contains("not UTF-8"),
            "{keys}"
        );
    }
}
