package tightknit.yarn;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.File;
import java.io.IOException;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.FutureTask;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.hadoop.yarn.applications.distributedshell.Client;
import org.junit.jupiter.api.Test;

/** The manual's job, from its submission to its clique, as the service shows it. */
final class JobTest extends Fixture {
  private static final ObjectMapper JSON = new ObjectMapper();
  private String service;

  @Test
  void containersFormACliqueAndTheServiceFollowsThem() throws Exception {
    Machine machine = measured();
    String simulated = "--topology=" + Machine.FOLDER.resolve("matrix");
    machine.site.set(Settings.OPTIONS, simulated);
    Cluster cluster = new Cluster(machine);
    running.add(cluster::stop);
    cluster.start();
    String address = Cluster.freeAddress();
    service = "http://" + address;
    tightknit("serve", "--listen", address, "--data-dir", Machine.FOLDER.resolve("data").toString());
    String nodeManager = "http://" + cluster.conf.get("yarn.nodemanager.webapp.address");
    tightknit("yarn", "follow", "--node-manager", nodeManager, "--service", service, "--node", "n0", simulated);
    eventually(() -> node().path("owner").asText().equals("node_manager"));
    assertTrue(node().get("simulated").asBoolean());

    // The ranks wait for a file, so that there is time to see them.
    Path rank = machine.script("rank", "until [ -e \"${0%/*}/go\" ]; do sleep 0.1; done; exec tightknit rank");
    FutureTask<Boolean> job = submit(cluster, 2, 2, rank);
    eventually(() -> node().get("tenants").size() == 2 || job.isDone());
    Map<String, String> shown = new TreeMap<>();
    for (JsonNode tenant : node().get("tenants")) {
      shown.put(tenant.get("name").asText(), tenant.get("gpus").toString());
      assertEquals(tenant.get("ideal_cost"), tenant.get("cost"));
    }
    Map<String, String> assigned = new TreeMap<>();
    cluster.gpus().getDeviceMappingManager().getAllUsedDevices().get(GpuPlugin.RESOURCE).values().forEach(
        id -> assigned.put(
            id.toString(),
            "[" + ids(cluster.gpus().getDeviceMappingManager().getAllocatedDevices(GpuPlugin.RESOURCE, id)) + "]"));
    assertEquals(2, assigned.size());
    assertEquals(assigned, shown);

    machine.write("go", "");
    assertTrue(job.get());
    List<Integer> ranks = new ArrayList<>();
    for (Path output : outputs(cluster)) {
      for (JsonNode report : JSON.readerFor(JsonNode.class).<JsonNode>readValues(output.toFile()).readAll()) {
        assertTrue(report.get("verified").asBoolean());
        ranks.add(report.get("rank").asInt());
      }
    }
    ranks.sort(null);
    assertEquals(Arrays.asList(0, 1, 2, 3), ranks);
    eventually(() -> node().get("tenants").size() == 0);
    assertBinaryChoseEverySet();
  }

  private FutureTask<Boolean> submit(Cluster cluster, int containers, int gpus, Path rank) throws Exception {
    Client client = new Client(cluster.conf);
    client.init(
        new String[] {
          "-jar", new File(Client.class.getProtectionDomain().getCodeSource().getLocation().toURI()).getPath(),
          "-num_containers", "" + containers,
          "-container_resources", "memory-mb=1024,vcores=1,nvidia.com/gpu=" + gpus,
          "-master_memory", "512",
          "-localize_files", REPOSITORY.resolve("examples/yarn/ranks.sh").toString(),
          "-shell_command", "bash ranks.sh " + containers + " " + gpus + " " + rank,
          "-shell_env", "TIGHTKNIT_URL=" + service,
          "-shell_env", "TIGHTKNIT_CLIQUE_SECRET=test",
          "-shell_env", "TIGHTKNIT_SIMULATED=1"
        });
    FutureTask<Boolean> job = new FutureTask<>(client::run);
    Child.daemon("job", job).start();
    return job;
  }

  private static List<Path> outputs(Cluster cluster) throws IOException {
    try (Stream<Path> files = Files.walk(cluster.logs)) {
      return files.filter(file -> file.endsWith("stdout")).collect(Collectors.toList());
    }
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
