package tightknit.yarn;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.IntSummaryStatistics;
import java.util.Map;
import java.util.Set;
import java.util.function.ToIntFunction;
import java.util.stream.IntStream;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.resourceplugin.com.nvidia.NvidiaGPUPluginForRuntimeV2;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.resourceplugin.com.nvidia.NvidiaGPUPluginForRuntimeV2.DeviceLinkType;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

/** The sets that it chooses, beside those of Hadoop's plugin and of brute force. */
final class PlacementTest extends Fixture {
  private interface Check {
    void of(int free, int count, Map<String, String> policy, Set<Device> chosen);
  }

  private void forEveryQuestion(GpuPlugin plugin, Check check) throws Exception {
    Set<Device> all = plugin.getDevices();
    for (int free = 1; free < 1 << all.size(); free++) {
      for (int count = 1; count <= Integer.bitCount(free); count++) {
        for (Map<String, String> policy : Arrays.asList(PACK, SPREAD)) {
          Set<Device> chosen = plugin.allocateDevices(only(all, free), count, policy);
          assertEquals(count, chosen.size());
          assertTrue(only(all, free).containsAll(chosen));
          check.of(free, count, policy, chosen);
        }
      }
    }
    assertBinaryChoseEverySet();
  }

  @ParameterizedTest
  @ValueSource(
      strings = {"measured/topology.txt", "topologies/smi/rtx2080ti-8gpu-pcie-pix-phb-sys.txt"})
  void underHadoopsWeightsNoSetIsWorseThanHadoops(String matrix) throws Exception {
    Machine machine = new Machine(publicData(matrix), 8);
    machine.site.set(Settings.WEIGHTS, "hadoop");
    NvidiaGPUPluginForRuntimeV2 hadoop = new NvidiaGPUPluginForRuntimeV2();
    Set<Device> all = hadoop.getDevices();
    hadoop.initCostTable();
    ToIntFunction<Set<Device>> cost =
        set -> hadoop.computeCostOfDevices(set.toArray(new Device[0]));
    forEveryQuestion(
        start(machine),
        (free, count, policy, ours) -> {
          Set<Device> theirs = hadoop.allocateDevices(only(all, free), count, policy);
          // Both searches are exact, so neither can be better.
          assertEquals(
              cost.applyAsInt(theirs), cost.applyAsInt(ours), () -> ours + " beside " + theirs);
        });
  }

  @ParameterizedTest
  @CsvSource({
    "a100-8gpu-nvswitch-esc, NumberFormatException",
    "a100-4gpu-nvswitch-mlx5, NumberFormatException",
    "a100-4gpu-pcie-nv12-bridges, NumberFormatException",
    "a100-8gpu-no-nvlink-glued-affinity, NumberFormatException",
    "h100-8gpu-nvswitch-19nic-glued-0na, NumberFormatException",
    "b200-8gpu-nvswitch, NumberFormatException",
    "h100-8gpu-pairs-nv17-nv18, NullPointerException",
  })
  void todaysMachinesGetTheOptimumWhereHadoopsPluginThrows(String name, String hadoopsFailure)
      throws Exception {
    Path reading = publicData("topologies/smi/" + name + ".expect.json");
    JsonNode links = new ObjectMapper().readTree(reading.toFile()).get("links");
    int[] costs = IntStream.range(0, 1 << links.size()).map(set -> cost(links, set)).toArray();
    Machine machine = new Machine(reading.resolveSibling(name + ".txt"), links.size());
    machine.site.set(Settings.WEIGHTS, "hadoop");
    forEveryQuestion(
        start(machine),
        (free, count, policy, chosen) -> {
          IntSummaryStatistics range =
              IntStream.rangeClosed(0, free)
                  .filter(set -> (set & ~free) == 0 && Integer.bitCount(set) == count)
                  .map(set -> costs[set])
                  .summaryStatistics();
          int set = chosen.stream().mapToInt(device -> 1 << device.getId()).sum();
          assertEquals(policy == PACK ? range.getMin() : range.getMax(), costs[set]);
        });

    NvidiaGPUPluginForRuntimeV2 hadoop = new NvidiaGPUPluginForRuntimeV2();
    Set<Device> all = hadoop.getDevices();
    Exception thrown =
        assertThrows(RuntimeException.class, () -> hadoop.allocateDevices(all, 2, PACK));
    assertEquals(hadoopsFailure, thrown.getClass().getSimpleName());
  }

  private static int cost(JsonNode links, int set) {
    int cost = 0;
    for (int a = 0; a < links.size(); a++) {
      for (int b = 0; b < a; b++) {
        cost += (set >> a & set >> b & 1) * link(links.get(a).get(b).asText()).getWeight();
      }
    }
    return cost;
  }

  private static DeviceLinkType link(String label) {
    switch (label) {
      case "PIX":
        return DeviceLinkType.P2PLinkSingleSwitch;
      case "PXB":
        return DeviceLinkType.P2PLinkMultiSwitch;
      case "PHB":
      case "NODE":
        return DeviceLinkType.P2PLinkSameCPUSocket;
      case "SYS":
        return DeviceLinkType.P2PLinkCrossCPUSocket;
      default:
        return DeviceLinkType.valueOf(
            "P2PLinkNVLink" + Math.min(9, Integer.parseInt(label.substring(2))));
    }
  }

  @Test
  void theDefaultWeightsPreferOneSwitchAndOneGpuLeavesPairsWhole() throws Exception {
    GpuPlugin plugin =
        start(new Machine(publicData("topologies/smi/rtx2080ti-8gpu-pcie-pix-phb-sys.txt"), 8));
    // 0 and 1 share a switch, and 4 is across the sockets.
    Set<Device> free = only(plugin.getDevices(), 0b10011);
    assertEquals("0,1", ids(plugin.allocateDevices(free, 2, PACK)));
    assertEquals("4", ids(plugin.allocateDevices(free, 1, PACK)));
    assertBinaryChoseEverySet();
  }
}
