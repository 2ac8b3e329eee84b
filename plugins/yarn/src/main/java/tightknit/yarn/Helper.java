package tightknit.yarn;

import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.StringJoiner;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Keeps the helper process, {@code tightknit yarn choose}, running, and asks it for GPUs.
 *
 * <p>A thread starts and restarts the helper, so a container waits only for a process that has
 * answered well so far, and for one deadline at most.
 */
final class Helper {
  private static final Logger LOG = LoggerFactory.getLogger(Helper.class);
  private static final String GREETING = "tightknit-yarn 1 ";

  /** The wait for the greeting. It is longer than the helper's own wait for a cold driver. */
  private static final long START_MS = 120_000;

  /** The NodeManager's own start waits for this many deadlines. */
  private static final int FIRST_START_DEADLINES = 10;

  private static final long FIRST_PAUSE_MS = 1000;
  private static final long LONGEST_PAUSE_MS = 60_000;

  private final List<String> command;

  /** A question that a new process must answer well before containers depend on it. */
  private final Question probe;

  private final int deadlineMs;
  private final Thread supervisor = Child.daemon("helper", this::supervise);
  private final CountDownLatch firstStart = new CountDownLatch(1);
  private final AtomicLong serials = new AtomicLong();

  /** The process that can be asked, or null while there is a problem. */
  private volatile Child ready;

  private volatile String problem = "it is still starting";
  private volatile boolean isSimulated;

  private Helper(Settings settings, Set<Device> devices) {
    StringJoiner list = new StringJoiner(",", "--devices=", "");
    for (Device device : devices) {
      list.add(device.getId() + "=" + device.getBusID());
    }
    command = new ArrayList<>(settings.command);
    command.add(list.toString());
    probe = new Question(devices, 1, false);
    deadlineMs = settings.deadlineMs;
  }

  static Helper start(Settings settings, Set<Device> devices) {
    Helper helper = new Helper(settings, devices);
    helper.supervisor.start();
    try {
      helper.firstStart.await(FIRST_START_DEADLINES * settings.deadlineMs, TimeUnit.MILLISECONDS);
    } catch (InterruptedException interrupted) {
      Thread.currentThread().interrupt();
    }
    return helper;
  }

  Answer ask(Question question) throws IOException {
    Child child = ready;
    if (child == null) {
      throw new IOException(describeProblem());
    }
    try {
      return ask(child, question);
    } catch (IOException failure) {
      // The process is killed, because its late answer would be taken for the next one.
      problem = failure.getMessage();
      ready = null;
      child.kill();
      throw new IOException(describeProblem(), failure);
    }
  }

  private Answer ask(Child child, Question question) throws IOException {
    long serial = serials.incrementAndGet();
    String line = child.exchange(serial + " " + question + "\n", deadlineMs);
    if (line == null) {
      throw new IOException("it ended without an answer");
    }
    return new Answer(line, serial, question);
  }

  boolean isSimulated() {
    return isSimulated;
  }

  void stop() {
    supervisor.interrupt();
  }

  private String describeProblem() {
    return "`" + command.get(0) + " yarn choose` cannot be asked: " + problem;
  }

  /** Restarts the process whenever it ends, at pauses that double until it has run for a while. */
  private void supervise() {
    try {
      long pauseMs = FIRST_PAUSE_MS;
      while (true) {
        long start = System.nanoTime();
        runOnce();
        long ranMs = TimeUnit.NANOSECONDS.toMillis(System.nanoTime() - start);
        if (ranMs > START_MS + LONGEST_PAUSE_MS) {
          pauseMs = FIRST_PAUSE_MS;
        }
        LOG.warn("{}; starting it again in {} s", describeProblem(), pauseMs / 1000);
        firstStart.countDown();
        Thread.sleep(pauseMs);
        pauseMs = Math.min(2 * pauseMs, LONGEST_PAUSE_MS);
      }
    } catch (InterruptedException stopped) {
      problem = "it was stopped";
    }
  }

  /** Starts one process, and returns when it has ended. */
  private void runOnce() throws InterruptedException {
    Child child;
    try {
      child = new Child(command);
    } catch (IOException failure) {
      problem = failure.getMessage() + "; install it, or set " + Settings.BINARY + " to its path";
      return;
    }
    try {
      handshake(child);
      ready = child;
      firstStart.countDown();
      while (ready == child) {
        if (child.awaitExit(FIRST_PAUSE_MS) && ready == child) {
          throw new IOException(child.describeExit());
        }
      }
    } catch (IOException failure) {
      problem = failure.getMessage();
    } finally {
      ready = null;
      child.kill();
    }
    // A process that is stuck in the driver outlives its kill. More would only pile up behind it.
    while (!child.awaitExit(LONGEST_PAUSE_MS)) {
      LOG.warn("{}, and it does not end; check the NVIDIA driver", describeProblem());
    }
  }

  private void handshake(Child child) throws IOException, InterruptedException {
    String line = child.exchange("", START_MS);
    if (line == null) {
      throw new IOException(child.describeExit());
    }
    boolean saysSimulated = line.equals(GREETING + "simulated");
    if (!saysSimulated && !line.equals(GREETING + "real")) {
      throw new IOException(
          "it greets with "
              + Lines.quote(line)
              + "; install the binary and the jar of one release");
    }
    isSimulated = saysSimulated;
    ask(child, probe);
    LOG.info(
        "{} chooses among {} {} GPUs",
        command.get(0),
        probe.free.size(),
        line.substring(GREETING.length()));
  }
}
