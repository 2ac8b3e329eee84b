//! YARN's `capacity-scheduler.xml` as queues.

use proptest::prelude::*;
use tightknit_scheduler::cluster::Queues;

use crate::support::seeded;

/// The XML for lines such as `root.queues = a,b`.
fn xml(settings: &str) -> String {
    let mut xml = String::from("<?xml version=\"1.0\"?>\n<configuration>\n");
    for (name, value) in settings.lines().filter_map(|line| line.split_once(" = ")) {
        let name = format!("yarn.scheduler.capacity.{}", name.trim());
        xml += &format!("<property><name>{name}</name><value>{value}</value></property>\n");
    }
    xml + "</configuration>\n"
}

/// Checks that the settings give the queues of our YAML, and returns the notes.
fn assert_same(settings: &str, yaml: &str) -> String {
    let (queues, notes) = Queues::parse_with_notes(xml(settings).as_bytes()).unwrap();
    let ours = format!("preemption: false\nqueues: {yaml}");
    assert_eq!(queues, Queues::parse(ours.as_bytes()).unwrap());
    notes.join("\n")
}

const SITE: &str = "
    root.queues = research, serving
    root.capacity = 100
    root.maximum-application-lifetime = 86400
    root.research.capacity = 60
    root.research.maximum-capacity = 80
    root.research.queues = vision,speech
    root.research.vision.capacity = 50
    root.research.vision.user-limit-factor = 2
    root.research.vision.maximum-application-lifetime = 3600
    root.research.vision.acl_submit_applications = user-a
    root.research.speech.capacity = 50
    root.research.speech.maximum-capacity = -1
    root.research.speech.user-limit-factor = -1
    root.research.speech.state = RUNNING
    root.serving.capacity = 40
    root.serving.disable_preemption = true
    root.serving.acl_submit_applications = *
    root.serving.state = STOPPED
    root.retired.capacity = 10
    node-locality-delay = 40";

#[test]
fn a_site_keeps_its_tree_and_hears_of_each_setting_that_is_left_out() {
    let notes = assert_same(
        SITE,
        "[{name: research, guaranteed: 60%, maximum: 80%, max_run_seconds: 86400, queues: [
            {name: vision, guaranteed: 50%, user_limit: 75%, max_run_seconds: 3600},
            {name: speech, guaranteed: 50%, max_run_seconds: 86400}]},
          {name: serving, guaranteed: 40%, preemptible: false, max_run_seconds: 86400}]",
    );
    let expected = [
        "preemption is off",
        "root.serving: a `state` other than RUNNING",
        "root.serving: no `user_limit`",
        "`acl_submit_applications` of root.research.vision, root.serving has no counterpart",
        "`node-locality-delay` has no counterpart",
        "`retired.capacity` of root has no counterpart",
    ];
    assert_eq!(notes.lines().count(), expected.len(), "{notes}");
    for (note, start) in notes.lines().zip(expected) {
        assert!(note.starts_with(start), "{note}");
    }
}

#[test]
fn every_mode_of_capacity_is_read() {
    let pair = |a: &str, b: &str| {
        format!("root.queues = a,b\nroot.a.capacity = {a}\nroot.b.capacity = {b}\n")
    };
    let ours =
        |a: &str, b: &str| format!("[{{name: a, guaranteed: {a}}}, {{name: b, guaranteed: {b}}}]");
    for (yarn, expected) in [
        (["12.5", "87.5"], ["12.5%", "87.5%"]),
        (["50.02", "50.02"], ["50%", "50%"]),
        (["3w", "1w"], ["75%", "25%"]),
        (["20", "5w"], ["20%", "80%"]),
        (["[memory=1024, yarn.io/gpu=8]", "[yarn.io/gpu=4]"], ["8", "4"]),
        (["[vcores=2w,yarn.io/gpu=30%]", "[yarn.io/gpu=1w]"], ["30%", "70%"]),
    ] {
        assert_same(&pair(yarn[0], yarn[1]), &ours(expected[0], expected[1]));
    }

    let settings =
        pair("[memory=4096,vcores=4]", "0") + "root.a.queues = c\nroot.a.c.capacity = 100";
    let notes = assert_same(&settings, "[{name: a, queues: [{name: c}]}, {name: b}]");
    assert!(notes.contains("root.a: a capacity without `yarn.io/gpu`"), "{notes}");
    assert!(notes.contains("root.a.c: no guarantee"), "{notes}");
}

#[test]
fn queues_that_share_a_name_are_named_by_their_path() {
    let notes = assert_same(
        "root.queues = a,default\nroot.a.queues = default,other",
        "[{name: a, queues: [{name: a-default}, {name: other}]}, {name: default}]",
    );
    assert!(notes.contains("root.a.default: named by the path"), "{notes}");
}

#[test]
fn properties_are_read_as_hadoop_reads_them() {
    let file = r#"<!-- A licence --><configuration>
        <property name="yarn.scheduler.capacity.root.queues" value="a"/>
        <property name="yarn.resourcemanager.scheduler.monitor.enable" value="true"/>
        <property name="yarn.scheduler.capacity.root.a.capacity" value="10"/>
        <property>
          <value> <![CDATA[20]]> </value> <description>R&amp;D</description> <final>true</final>
          <name>
            yarn.scheduler.capacity.root.a.capacity
          </name>
        </property>
        <property name="yarn.scheduler.capacity.root.a.capacity" value="30"/>
        <!-- <property name="yarn.scheduler.capacity.root.queues" value="b"/> -->
    </configuration>"#;
    assert_eq!(
        Queues::parse(file.as_bytes()),
        Queues::parse(b"queues: [{name: a, guaranteed: 20%}]")
    );
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    for (file, message) in [
        (xml("root.queues = a\nroot.a.capacity = ${share}"), "line 4: `capacity` of root.a is"),
        (xml("root.queues = a,b\nroot.a.capacity = 70\nroot.b.capacity = 70"), "guaranteed more"),
        (xml("root.queues = a,a"), "line 3: `a` is listed twice"),
        (xml("root.queues = a\"b"), "is not a name"),
        (xml("maximum-applications = 10"), "root.queues: it is missing"),
        (xml(SITE).replace("</configuration>", ""), "there is no `</configuration>`"),
        (xml(SITE).replacen("</name>", "</value>", 1), "line 3: bad XML"),
        ("<configuration><xi:include href=\"a.xml\"/>".into(), "`include` is not followed"),
        ("<allocations><queue name=\"a\"/></allocations>".into(), "yarn fs2cs"),
    ] {
        let error = Queues::parse(file.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(message), "wanted {message:?}, got {error:?}");
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_damaged_file_is_refused_or_gives_queues_that_can_be_stored(
        place: prop::sample::Index,
        removed in 0usize..4,
        inserted in "[-.,<>&\"w%é0-9\\[\\]]{0,3}",
    ) {
        let mut file = xml(SITE).into_bytes();
        let start = place.index(file.len() - removed);
        file.splice(start..start + removed, inserted.bytes());
        if let Ok(queues) = Queues::parse(&file) {
            let stored = serde_json::to_vec(&queues).unwrap();
            prop_assert_eq!(Queues::parse(&stored), Ok(queues));
        }
    }
}
