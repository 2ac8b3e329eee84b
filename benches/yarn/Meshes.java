package tightknit.yarn;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.Map;
import java.util.Set;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;

/** A simulated machine with a cube mesh of up to 8 GPUs on each socket, which Hadoop's plugin can read. */
final class Meshes {
  private static final String[] BY_DIFFERENCE = {"X", "NV1", "NV1", "NV2", "NV2", "PHB", "PHB", "PHB"};
  private static final Map<String, Integer> WEIGHTS = Map.of("X", 0, "NV1", 90, "NV2", 80, "PHB", 200, "SYS", 300);

  private static String link(int a, int b) {
    return a / 8 == b / 8 ? BY_DIFFERENCE[a ^ b] : "SYS";
  }

  static void install(int gpus) throws IOException {
    StringBuilder header = new StringBuilder();
    StringBuilder rows = new StringBuilder();
    for (int a = 0; a < gpus; a++) {
      header.append("\tGPU").append(a);
      rows.append("GPU").append(a);
      for (int b = 0; b < gpus; b++) {
        rows.append('\t').append(link(a, b));
      }
      rows.append("\t0-63\n");
    }
    new Machine((header + "\tCPU Affinity\n" + rows).getBytes(StandardCharsets.UTF_8), gpus, index -> index);
  }

  static int cost(Set<Device> gpus) {
    int twice = 0;
    for (Device a : gpus) {
      for (Device b : gpus) {
        twice += WEIGHTS.get(link(a.getId(), b.getId()));
      }
    }
    return twice / 2;
  }
}
