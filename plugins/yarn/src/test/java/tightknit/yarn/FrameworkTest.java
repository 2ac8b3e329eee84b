package tightknit.yarn;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Files;
import java.util.Collections;
import java.util.HashMap;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;
import org.apache.hadoop.yarn.api.records.Resource;
import org.apache.hadoop.yarn.exceptions.YarnRuntimeException;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.resources.ResourceHandlerException;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.runtime.docker.DockerRunCommand;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.resourceplugin.com.nvidia.NvidiaGPUPluginForRuntimeV2;
import org.junit.jupiter.api.Test;

/** The plugin as Hadoop's loader, mapping manager and resource handler use it. */
final class FrameworkTest extends Fixture {
  private Framework boot(Machine machine, Class<?> plugin) throws Exception {
    Framework node = new Framework(machine.site, plugin);
    running.add(node::stop);
    return node;
  }

  private static Machine withReversedMinors() throws Exception {
    return new Machine(
        Files.readAllBytes(publicData("measured/topology.txt")), 8, index -> 7 - index);
  }

  @Test
  void assignsAndReleases() throws Exception {
    Framework node = boot(measured(), GpuPlugin.class);
    Resource offered = Resource.newInstance(1024, 1);
    node.adapter.getNodeResourceHandlerInstance().updateConfiguredResource(offered);
    assertEquals(8, offered.getResourceValue("nvidia.com/gpu"));

    assertEquals("", ids(node.start(1, 0, PACK)));
    assertEquals("0", ids(node.start(2, 1, PACK)));
    assertEquals("4,5,6,7", ids(node.start(3, 4, PACK)));
    assertThrows(ResourceHandlerException.class, () -> node.start(4, 4, PACK));
    node.handler.postComplete(Framework.id(2));
    assertEquals("0,1,2,3", ids(node.start(5, 4, PACK)));
    assertBinaryChoseEverySet();
  }

  @Test
  void recoversWhatHadoopsPluginAssignedAndTheOtherWayRound() throws Exception {
    Machine machine = measured();
    Framework before = boot(machine, NvidiaGPUPluginForRuntimeV2.class);
    Set<Device> first = before.start(1, 3, SPREAD);

    Framework switched = boot(machine, GpuPlugin.class);
    assertEquals(first, switched.recover(1, before.stored.get(1)));
    Set<Device> second = switched.start(2, 5, PACK);
    assertTrue(Collections.disjoint(first, second));

    for (Class<?> plugin : new Class<?>[] {GpuPlugin.class, NvidiaGPUPluginForRuntimeV2.class}) {
      Framework after = boot(machine, plugin);
      assertEquals(first, after.recover(1, before.stored.get(1)));
      assertEquals(second, after.recover(2, switched.stored.get(2)));
      after.handler.postComplete(Framework.id(1));
      assertEquals(first, after.start(3, 3, PACK));
    }
    assertBinaryChoseEverySet();
  }

  @Test
  void recoversAfterAGpuWasLost() throws Exception {
    Machine machine = measured();
    Framework before = boot(machine, NvidiaGPUPluginForRuntimeV2.class);
    Set<Device> all = before.start(1, 8, PACK);
    machine.lose(2);

    Framework after = boot(machine, GpuPlugin.class);
    assertEquals(all, after.recover(1, before.stored.get(1)));
    after.handler.postComplete(Framework.id(1));
    assertEquals("0,1,3,4,5,6,7", ids(after.start(2, 7, PACK)));
  }

  @Test
  void fencesByMinorNumberAndWarnsThatHadoopsRecordsDiffer() throws Exception {
    Machine machine = withReversedMinors();
    Framework node = boot(machine, GpuPlugin.class);
    node.start(1, 1, PACK);
    assertEquals("4,5,6,7", ids(node.start(2, 4, PACK)));
    assertEquals(
        "--container_id container_1_0001_01_000002"
            + " --excluded_devices c-195:7-rwm,c-195:6-rwm,c-195:5-rwm,c-195:4-rwm"
            + " --allowed_devices 195:3,195:2,195:1,195:0",
        node.fences.get(1));

    assertLogged("GPU 0 is /dev/nvidia7, unlike in Hadoop's plugin");
    Framework hadoops = boot(machine, NvidiaGPUPluginForRuntimeV2.class);
    hadoops.start(3, 1, PACK);
    assertThrows(ResourceHandlerException.class, () -> node.recover(3, hadoops.stored.get(3)));
  }

  @Test
  void dockerGetsWhatHadoopsPluginGivesIt() throws Exception {
    Machine machine = measured();
    for (Class<?> plugin : new Class<?>[] {NvidiaGPUPluginForRuntimeV2.class, GpuPlugin.class}) {
      Framework node = boot(machine, plugin);
      node.start(1, 1, PACK);
      node.start(2, 7, PACK);
      DockerRunCommand docker = new DockerRunCommand("name", "user", "image");
      node.adapter
          .getDockerCommandPluginInstance()
          .updateDockerRunCommand(docker, node.container(2));
      assertEquals(
          Collections.singletonList("nvidia"),
          docker.getDockerCommandWithArguments().get("runtime"));
      assertEquals("1,2,3,4,5,6,7", docker.getEnv().get("NVIDIA_VISIBLE_DEVICES"));
      assertEquals(
          plugin == GpuPlugin.class ? "1,2,3,4,5,6,7" : null,
          docker.getEnv().get("TIGHTKNIT_GPUS"));
    }
  }

  @Test
  void aGpuWithAnXidIsAvoidedAndAShortageFailsOnlyThatContainer() throws Exception {
    Machine machine = withReversedMinors();
    machine.installNvml(REPOSITORY.resolve("tests/fakes/nvml.c"));
    Framework node = boot(machine, GpuPlugin.class);
    machine.write("xid-1", "79");
    assertShortage(
        node, "too few healthy GPUs: 8 wanted, 8 free, 7 of them healthy; GPU 1: ", "79");
    assertEquals("4,5,6,7", ids(node.start(2, 4, PACK)));
    assertEquals("0,2,3", ids(node.start(3, 3, SPREAD)));
    assertFalse(log.toString().contains("nvidia-smi stands in"));
  }

  @Test
  void withoutNvmlAGpuThatLeavesTheBusIsAvoided() throws Exception {
    Machine machine = measured();
    machine.site.set(Settings.OPTIONS, "--probe-seconds 1");
    Framework node = boot(machine, GpuPlugin.class);
    machine.lose(1);
    assertShortage(node, "7 of them healthy; GPU 1: ", "nvidia-smi cannot reach it");
    assertEquals("4,5,6,7", ids(node.start(2, 4, PACK)));
  }

  private void assertShortage(Framework node, String count, String cause) throws Exception {
    eventually(
        () -> {
          try {
            node.start(1, 8, PACK);
            node.handler.postComplete(Framework.id(1));
            return false;
          } catch (YarnRuntimeException refusal) {
            assertTrue(refusal.getMessage().contains(count), refusal.getMessage());
            assertTrue(refusal.getMessage().contains(cause), refusal.getMessage());
            return true;
          }
        });
    assertEquals(new TreeSet<Device>(), node.devices(1));
  }

  @Test
  void aContainersEnvironmentReachesTheBinaryOnlyAsAPolicy() throws Exception {
    Machine machine = measured();
    String spy = "cd \"${0%/*}\"; { echo \"$@\"; env; } >started; tee heard | tightknit \"$@\"";
    machine.site.set(Settings.BINARY, machine.script("spy", spy).toString());
    Framework node = boot(machine, GpuPlugin.class);
    StringBuilder heard = new StringBuilder("1 pack 1 0,1,2,3,4,5,6,7\n");
    int serial = 1;
    for (String value :
        new String[] {"sPrEaD", "pack", "", "spread ", "--weights=mark", "spread 8 0\n$(mark)"}) {
      Map<String, String> environment = new HashMap<>();
      for (String name :
          new String[] {"NVIDIA_TOPO_POLICY", "NVIDIA_SMI_PATH", "PATH", Settings.BINARY}) {
        environment.put(name, value);
      }
      assertEquals(2, node.start(++serial, 2, environment).size());
      node.handler.postComplete(Framework.id(serial));
      heard
          .append(serial)
          .append(value.equals("sPrEaD") ? " spread" : " pack")
          .append(" 2 0,1,2,3,4,5,6,7\n");
    }
    eventually(() -> heard.toString().equals(read("heard")));
    assertFalse(read("started").contains("=mark"));
    assertBinaryChoseEverySet();
  }

  private static String read(String name) throws Exception {
    return new String(Files.readAllBytes(Machine.FOLDER.resolve(name)), "UTF-8");
  }
}
