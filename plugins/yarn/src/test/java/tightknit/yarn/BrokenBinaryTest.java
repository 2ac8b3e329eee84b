package tightknit.yarn;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTimeout;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.params.provider.Arguments.arguments;

import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.time.Duration;
import java.util.Set;
import java.util.stream.Stream;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.Arguments;
import org.junit.jupiter.params.provider.MethodSource;

/** Whatever the binary does, a container gets free GPUs in time, and the log says why. */
final class BrokenBinaryTest extends Fixture {
  /** Passes the plugin's trial, and so is asked for a container. */
  private static final String STARTS_WELL =
      "echo tightknit-yarn 1 real; read -r _; echo 1 0 - fine; ";

  private static final String THEN_ASKED = STARTS_WELL + "read -r _; ";
  private static final int DEADLINE_MS = 500;

  static Stream<Arguments> binaries() {
    return Stream.of(
        arguments(null, "install it, or set tightknit.yarn.binary"),
        arguments(
            "echo error: no yarn here >&2; exit 2",
            "exited with code 2 after `error: no yarn here`"),
        arguments("kill -SEGV $$", "exited with code 139"),
        arguments("exec sleep 600", "it is still starting"),
        arguments("exec yes", "it greets with `y`"),
        arguments("exec cat /dev/zero", "a line of over 8192 bytes"),
        arguments("echo tightknit-yarn 2 real; exec cat", "the binary and the jar of one release"),
        arguments(THEN_ASKED + "kill -KILL $$", "cannot be asked"),
        arguments(THEN_ASKED + "exec sleep 600", "no answer in time"),
        arguments(THEN_ASKED + "kill -STOP $$", "no answer in time"),
        arguments(THEN_ASKED + "exec yes 3>&1 >&2", "no answer in time"),
        arguments(THEN_ASKED + "while printf 2; do sleep 0.05; done", "no answer in time"),
        arguments(THEN_ASKED + "printf '\\377\\033[2J\\n'; exec cat", " [2J`, which is no answer"),
        arguments(
            THEN_ASKED + "echo 2 0,1 - taken ones; exec cat",
            "no answer to `pack 2 1,2,3,4,5,6,7`"),
        arguments(THEN_ASKED + "echo 2 - - no reason; exec cat", "no answer to"),
        arguments(STARTS_WELL + "exec yes 1 4,5 - stale", "no answer to"));
  }

  @ParameterizedTest
  @MethodSource("binaries")
  void containersStillStart(String script, String reason) throws Exception {
    Machine machine = measured();
    Path binary =
        script == null ? Machine.FOLDER.resolve("missing") : machine.script("broken", script);
    machine.site.set(Settings.BINARY, binary.toString());
    machine.site.setInt(Settings.DEADLINE, DEADLINE_MS);
    GpuPlugin plugin = start(machine);
    Set<Device> free = only(plugin.getDevices(), 0b11111110);
    // Only the first of them may have to wait.
    assertTimeout(
        Duration.ofMillis(10 * DEADLINE_MS),
        () -> {
          for (int container = 0; container < 20; container++) {
            assertEquals("1,2", ids(plugin.allocateDevices(free, 2, PACK)));
          }
        });
    assertLogged(FALLBACK);
    assertLogged(reason);
    assertTrue(log.toString().length() < 100_000);
  }

  @Test
  void aHungBinaryIsKilledAndItsSuccessorChooses() throws Exception {
    Machine machine = measured();
    String script =
        "cd \"${0%/*}\"; [ -e pid ] && exec tightknit \"$@\"; echo $$ >pid; "
            + STARTS_WELL
            + "exec sleep 600";
    machine.site.set(Settings.BINARY, machine.script("once", script).toString());
    machine.site.setInt(Settings.DEADLINE, DEADLINE_MS);
    Framework node = new Framework(machine.site, GpuPlugin.class);
    running.add(node::stop);
    assertEquals("0", ids(node.start(1, 1, PACK)));
    assertLogged("no answer in time");
    eventually(
        () -> {
          node.handler.postComplete(Framework.id(2));
          return ids(node.start(2, 4, PACK)).equals("4,5,6,7");
        });
    assertFalse(
        Files.exists(Paths.get("/proc", Files.readAllLines(Machine.FOLDER.resolve("pid")).get(0))));
  }

  @Test
  void theFallbackTakesAGpuThatWasFailedOnlyIfItMust() throws Exception {
    Machine machine = measured();
    // The script ends only at the next question. If it ended at once, the plugin could close its
    // pipes before the answer is read.
    String script = THEN_ASKED + "echo 2 4,5 0,2 fine; read -r _";
    machine.site.set(Settings.BINARY, machine.script("last", script).toString());
    GpuPlugin plugin = start(machine);
    assertEquals("4,5", ids(plugin.allocateDevices(plugin.getDevices(), 2, PACK)));
    Set<Device> free = only(plugin.getDevices(), 0b1111);
    assertEquals("1,3", ids(plugin.allocateDevices(free, 2, PACK)));
    assertEquals("0,1,3", ids(plugin.allocateDevices(free, 3, PACK)));
  }
}
