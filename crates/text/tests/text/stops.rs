//! Stop strings are found wherever their text is cut.

use quantmill_text::reply::StopStrings;

fn stops(strings: &[&str]) -> StopStrings {
    StopStrings::new(&strings.iter().map(|&string| string.into()).collect::<Vec<_>>())
}

#[test]
fn the_text_before_a_stop_string_is_the_same_however_it_is_cut() {
    for (strings, text, expected, stopped) in [
        (&["END"][..], "one END two", "one ", true),
        (&["END"], "one EN", "one EN", false),
        (&["aab"], "aaab", "a", true),
        (&["abcd", "bc"], "abcd", "a", true),
        (&["bc", "abc"], "xabc", "x", true),
        (&["é!"], "café café!", "café caf", true),
        (&[""], "text", "text", false),
    ] {
        let characters: Vec<_> = text.chars().collect();
        for size in 1..=characters.len() {
            let mut stop = stops(strings);
            let pieces = characters.chunks(size).map(|piece| stop.push(&String::from_iter(piece)));
            let joined = pieces.collect::<String>() + &stop.finish();
            assert_eq!((&*joined, stop.stopped()), (expected, stopped), "{text} in {size}s");
        }
    }
}

#[test]
fn only_a_possible_start_is_withheld() {
    let mut stop = stops(&["</a>"]);
    let released = ["x < y <", "/", "b> </a"].map(|piece| stop.push(piece));
    assert_eq!(released, ["x < y ", "", "</b> "]);
    assert_eq!(stop.finish(), "</a");
}

#[test]
fn a_control_token_is_matched_but_never_released() {
    for (string, expected, stopped) in [
        ("<c>", "ab", true),
        ("b<c>d", "a", true),
        ("d<c>", "ab", true),
        ("<c>de", "abd", false),
        ("b<c>d<c>e", "abd", false),
    ] {
        let mut stop = stops(&[string]);
        assert!(stop.mentions("<c>") && !stop.mentions("<c>x"));
        let pieces =
            [stop.push("ab"), stop.push_control("<c>"), stop.push("d"), stop.push_control("<c>")];
        let joined = pieces.concat() + &stop.finish();
        assert_eq!((&*joined, stop.stopped()), (expected, stopped), "{string}");
    }
}
