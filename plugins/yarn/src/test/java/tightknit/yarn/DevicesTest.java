package tightknit.yarn;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import org.apache.hadoop.fs.FileUtil;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.YarnRuntimeType;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.resourceplugin.com.nvidia.NvidiaGPUPluginForRuntimeV2;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

/** The list of devices, and the settings. */
final class DevicesTest extends Fixture {
  private static Set<Device> list() throws IOException {
    return Inventory.take(Smi.listGpus(), new Driver(Machine.FOLDER)).devices();
  }

  @Test
  void theListIsHadoopsWithOrWithoutTheDriversFiles() throws Exception {
    Machine machine = new Machine(new byte[0], 12, index -> index);
    assertEquals(new NvidiaGPUPluginForRuntimeV2().getDevices(), list());
    machine.write("gpus", "0, 0000:10:00.0\r\n1, 0000:1a:00.0\r\n");
    FileUtil.fullyDelete(Machine.FOLDER.resolve("proc").toFile());
    assertEquals(new NvidiaGPUPluginForRuntimeV2().getDevices(), list());
  }

  @Test
  void whicheverGpuIsLostAndHoweverTheMinorsRunTheListStays() throws Exception {
    Random random = new Random(7450);
    for (int round = 0; round < 15; round++) {
      List<Integer> minors = new ArrayList<>();
      for (int minor = 2 + random.nextInt(15); minor > 0; minor--) {
        minors.add(2 * minor);
      }
      Collections.shuffle(minors, random);
      Machine machine = new Machine(new byte[0], minors.size(), minors::get);
      Set<Device> whole = list();
      int lost = random.nextInt(minors.size());
      machine.lose(lost);
      Set<Device> later = list();
      assertEquals(whole, later);
      assertEquals(minors.size(), later.size());
      for (Device device : later) {
        assertEquals(minors.get(device.getId()), device.getMinorNumber());
        assertEquals("/dev/nvidia" + device.getMinorNumber(), device.getDevPath());
        assertEquals(device.getId() != lost, device.isHealthy());
      }
    }
  }

  @Test
  void aGpuThatIsKeptFromTheNodeManagerIsNotListed() throws Exception {
    Machine machine = measured();
    machine.lose(7);
    machine.lose(6);
    machine.write(Machine.information(6), "Device Minor: \t 6\nGPU Excluded:\t Yes\n");
    Files.delete(Machine.FOLDER.resolve("dev/nvidia7"));
    assertEquals("0,1,2,3,4,5", ids(list()));
  }

  @Test
  void theMajorNumberIsThatOfTheDevicesFile() throws Exception {
    measured();
    Files.delete(Machine.FOLDER.resolve("dev/nvidia0"));
    Files.createSymbolicLink(Machine.FOLDER.resolve("dev/nvidia0"), Paths.get("/dev/null"));
    assertEquals(1, list().iterator().next().getMajorNumber());
  }

  @Test
  void dockerGetsUuidsWhereKnownAndIsToldOfSimulation() throws Exception {
    Machine machine = measured();
    String uuid = "GPU-00000000-1111-2222-3333-444444444444";
    machine.write(Machine.information(2), "GPU UUID: \t " + uuid + "\nDevice Minor: \t 2\n");
    machine.site.set(Settings.OPTIONS, "--topology " + Machine.FOLDER.resolve("matrix"));
    GpuPlugin plugin = start(machine);
    Set<Device> devices = only(plugin.getDevices(), 0b1100);
    Map<String, String> variables =
        plugin.onDevicesAllocated(devices, YarnRuntimeType.RUNTIME_DOCKER).getEnvs();
    assertEquals(uuid + ",3", variables.get("NVIDIA_VISIBLE_DEVICES"));
    assertEquals("2,3", variables.get("TIGHTKNIT_GPUS"));
    assertEquals("1", variables.get("TIGHTKNIT_SIMULATED"));
    assertNull(plugin.onDevicesAllocated(devices, YarnRuntimeType.RUNTIME_DEFAULT));
    assertNull(plugin.onDevicesAllocated(Collections.emptySet(), YarnRuntimeType.RUNTIME_DOCKER));
  }

  @ParameterizedTest
  @CsvSource(
      delimiter = '|',
      value = {
        "echo No devices were found; exit 6 | wrote `No devices were found` and it exited with code"
            + " 6",
        "exec yes | over 1024 lines",
        "echo 0, 0000:11:00.0; echo 1, 0000:11:00.0 | two GPUs would be /dev/nvidia1"
      })
  void aBadListStopsTheNodeManagerWithItsCause(String script, String cause) throws Exception {
    measured().script("smi", script);
    String message = assertThrows(IOException.class, DevicesTest::list).getMessage();
    assertTrue(message.contains(cause), message);
  }

  @ParameterizedTest
  @CsvSource({"0", "1s", "-5", "60001", "99999999999"})
  void aBadDeadlineIsRefused(String deadline) throws Exception {
    Machine machine = measured();
    machine.site.set(Settings.DEADLINE, deadline);
    assertEquals(
        "tightknit.yarn.deadline-ms is `" + deadline + "`; give milliseconds from 1 to 60000",
        assertThrows(IllegalArgumentException.class, () -> start(machine)).getMessage());
  }
}
