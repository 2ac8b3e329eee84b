package tightknit.yarn;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.File;
import java.io.IOException;
import java.net.URI;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import org.apache.hadoop.yarn.applications.distributedshell.Client;
import org.junit.jupiter.api.Test;

/** The manual's job, from its submission to its clique, as the service shows it. */
final class JobTest extends Fixture {
  private static final ObjectMapper JSON = new ObjectMapper();
  private Machine machine;
  private Cluster cluster;
  private String service;

  /** One test, since a cluster is slow to start. */
  @Test
  void jobsRunAndTheServiceFollowsThem() throws Exception {
    machine = measured();
    String gpus = "--topology=" + Machine.FOLDER.resolve("matrix");
    String faults = "--simulated-state=" + machine.write("state", "faulty: [0]");
    machine.site.set(Settings.OPTIONS, gpus + " " + faults);
    cluster = new Cluster(machine);
    running.add(cluster::stop);
    cluster.start();
    String address = Cluster.freeAddress();
    service = "http://" + address;
    tightknit(
        "serve", "--listen", address, "--data-dir", Machine.FOLDER.resolve("data").toString());
    String nodeManager = "http://" + cluster.conf.get("yarn.nodemanager.webapp.address");
    tightknit(
        "yarn",
        "follow",
        "--node-manager",
        nodeManager,
        "--service",
        service,
        "--node",
        "n0",
        gpus,
        faults);

    aUserIsToldOfTooFewHealthyGpus();
    eventually(() -> node().path("faults").size() == 1);
    assertEquals("node_manager", node().get("owner").asText());
    assertTrue(node().get("simulated").asBoolean());
    twoContainersFormAClique();
    eventually(() -> node().get("tenants").size() == 0);
    assertBinaryChoseEverySet();
  }

  private void aUserIsToldOfTooFewHealthyGpus() throws Exception {
    assertFalse(submit("-master_resources", "nvidia.com/gpu=8", "-shell_command", "true").get());
    String reason =
        "too few healthy GPUs: 8 wanted, 8 free, 7 of them healthy; GPU 0: a simulated fault";
    assertTrue(cluster.diagnostics().contains(reason), cluster::diagnostics);
  }

  private void twoContainersFormAClique() throws Exception {
    // The ranks wait for a file, so that there is time to see them.
    Path rank =
        machine.script(
            "rank",
            "cd \"${0%/*}\"; until [ -e go ]; do sleep 0.1; done; tightknit rank >$RANK.json");
    Future<Boolean> job =
        submit(
            "-num_containers", "2",
            "-container_resources", "memory-mb=1024,vcores=1,nvidia.com/gpu=2",
            "-localize_files", REPOSITORY.resolve("examples/yarn/ranks.sh").toString(),
            "-shell_command", "bash ranks.sh 2 2 " + rank,
            "-shell_env", "TIGHTKNIT_URL=" + service,
            "-shell_env", "TIGHTKNIT_CLIQUE_SECRET=test",
            "-shell_env", "TIGHTKNIT_SIMULATED=1");
    eventually(() -> node().get("tenants").size() == 2 || job.isDone());
    Map<String, String> shown = new TreeMap<>();
    for (JsonNode tenant : node().get("tenants")) {
      shown.put(tenant.get("name").asText(), tenant.get("gpus").toString());
      assertEquals(tenant.get("ideal_cost"), tenant.get("cost"));
    }
    assertEquals(2, shown.size(), cluster::diagnostics);
    assertEquals(cluster.assignments(), shown);

    machine.write("go", "");
    assertTrue(job.get(), cluster::diagnostics);
    for (int number = 0; number < 4; number++) {
      JsonNode report = JSON.readTree(Machine.FOLDER.resolve(number + ".json").toFile());
      assertEquals(number, report.get("rank").asInt());
      assertTrue(report.get("verified").asBoolean());
    }
  }

  private Future<Boolean> submit(String... arguments) throws Exception {
    File jar = new File(Client.class.getProtectionDomain().getCodeSource().getLocation().toURI());
    List<String> all =
        new ArrayList<>(Arrays.asList("-jar", jar.getPath(), "-master_memory", "512"));
    all.addAll(Arrays.asList(arguments));
    Client client = new Client(cluster.conf);
    client.init(all.toArray(new String[0]));
    FutureTask<Boolean> job = new FutureTask<>(client::run);
    Child.daemon("job", job).start();
    return job;
  }

  private void tightknit(String... arguments) throws IOException {
    List<String> command = new ArrayList<>(Arrays.asList(arguments));
    command.add(0, "tightknit");
    running.add(new Child(command)::kill);
  }

  private JsonNode node() {
    try {
      return JSON.readTree(URI.create(service + "/v1/nodes/n0").toURL());
    } catch (IOException notYet) {
      return JSON.createObjectNode();
    }
  }
}
