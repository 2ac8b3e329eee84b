package tightknit.yarn;

import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.io.StringWriter;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.TimeUnit;
import java.util.stream.Collectors;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;
import org.apache.log4j.Logger;
import org.apache.log4j.SimpleLayout;
import org.apache.log4j.WriterAppender;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;

/** What the tests share: the plugin's log, the public data, and an end to every helper. */
abstract class Fixture {
  static final Path REPOSITORY = Paths.get(System.getProperty("repository")).normalize();
  static final Map<String, String> PACK = Collections.emptyMap();
  static final Map<String, String> SPREAD =
      Collections.singletonMap(GpuPlugin.POLICY_VARIABLE, "SPREAD");
  static final String FALLBACK = "Taking the first free GPUs";

  final StringWriter log = new StringWriter();
  final List<AutoCloseable> running = new ArrayList<>();
  private final WriterAppender appender = new WriterAppender(new SimpleLayout(), log);

  @BeforeEach
  void listen() {
    Logger.getLogger("tightknit").addAppender(appender);
  }

  @AfterEach
  void stop() throws Exception {
    Collections.reverse(running);
    for (AutoCloseable thing : running) {
      thing.close();
    }
    Logger.getLogger("tightknit").removeAppender(appender);
  }

  static Path publicData(String name) {
    Path folder =
        REPOSITORY.resolve(System.getenv().getOrDefault("TIGHTKNIT_PUBLIC_DATA", "../shared"));
    assertTrue(
        Files.exists(folder.resolve(name)),
        folder.resolve(name) + " is missing; set TIGHTKNIT_PUBLIC_DATA");
    return folder.resolve(name);
  }

  /** A cube mesh, whose best quads are 0 to 3 and 4 to 7. */
  static Machine measured() throws IOException {
    return new Machine(publicData("measured/topology.txt"), 8);
  }

  GpuPlugin start(Machine machine) throws IOException {
    GpuPlugin plugin = new GpuPlugin();
    running.add(plugin::stop);
    plugin.setConf(machine.site);
    plugin.getDevices();
    return plugin;
  }

  static String ids(Set<Device> devices) {
    return devices.stream()
        .map(Device::getId)
        .sorted()
        .map(String::valueOf)
        .collect(Collectors.joining(","));
  }

  /** Those whose bit is set. */
  static Set<Device> only(Set<Device> devices, int bits) {
    return devices.stream()
        .filter(device -> (bits >> device.getId() & 1) == 1)
        .collect(Collectors.toSet());
  }

  void assertLogged(String text) {
    assertTrue(log.toString().contains(text), () -> "`" + text + "` is not in:\n" + log);
  }

  void assertBinaryChoseEverySet() {
    assertFalse(
        log.toString().contains(FALLBACK),
        () -> "is `tightknit` on PATH or in target/release?\n" + log);
  }

  void eventually(Callable<Boolean> condition) throws Exception {
    long end = System.nanoTime() + TimeUnit.SECONDS.toNanos(90);
    while (!condition.call()) {
      assertTrue(System.nanoTime() < end, () -> "waited in vain, after:\n" + log);
      Thread.sleep(50);
    }
  }
}
