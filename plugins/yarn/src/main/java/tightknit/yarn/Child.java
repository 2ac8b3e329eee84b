package tightknit.yarn;

import java.io.IOException;
import java.io.InputStream;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.RejectedExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** A process whose pipes only threads of its own touch, so that every wait for it can time out. */
final class Child {
  private static final Logger LOG = LoggerFactory.getLogger(Child.class);
  private static final int LOGGED_LINES_A_MINUTE = 60;
  private static final int LAST_WORDS_MS = 200;

  private final Process process;
  private final ExecutorService pipes = Executors.newSingleThreadExecutor(work -> daemon("pipes", work));
  private final Thread relay;
  private volatile String lastRemark = "";

  Child(List<String> command) throws IOException {
    process = new ProcessBuilder(command).start();
    relay = daemon("log", () -> relay(command.get(0), process.getErrorStream()));
    relay.start();
  }

  static Thread daemon(String job, Runnable work) {
    Thread thread = new Thread(work, "tightknit-" + job);
    thread.setDaemon(true);
    return thread;
  }

  /** Writes {@code request}, and returns the next line or null if there are no more. */
  String exchange(String request, long deadlineMs) throws IOException {
    Callable<String> exchange =
        () -> {
          if (!request.isEmpty()) {
            process.getOutputStream().write(request.getBytes(StandardCharsets.UTF_8));
            process.getOutputStream().flush();
          }
          return Lines.read(process.getInputStream());
        };
    try {
      return pipes.submit(exchange).get(deadlineMs, TimeUnit.MILLISECONDS);
    } catch (TimeoutException late) {
      throw new IOException("it gave no answer in time");
    } catch (ExecutionException failure) {
      throw new IOException(failure.getCause().getMessage(), failure.getCause());
    } catch (RejectedExecutionException killed) {
      throw new IOException("it has ended", killed);
    } catch (InterruptedException interrupted) {
      Thread.currentThread().interrupt();
      throw new IOException("the wait for it was interrupted", interrupted);
    }
  }

  boolean awaitExit(long deadlineMs) throws InterruptedException {
    return process.waitFor(deadlineMs, TimeUnit.MILLISECONDS);
  }

  /** How it ended, once its output has. */
  String ending() throws InterruptedException {
    if (!awaitExit(LAST_WORDS_MS)) {
      return "it closed its output";
    }
    relay.join(LAST_WORDS_MS);
    String words = lastRemark.isEmpty() ? "" : " after " + Lines.quote(lastRemark);
    return "it exited with code " + process.exitValue() + words;
  }

  /** On a thread, since closing a pipe can block for as long as a grandchild holds it. */
  void kill() {
    pipes.shutdown();
    daemon("kill", process::destroyForcibly).start();
  }

  private void relay(String program, InputStream remarks) {
    try {
      long minute = System.nanoTime();
      for (int logged = 1; ; logged++) {
        String remark = Lines.read(remarks);
        if (remark == null) {
          return;
        }
        lastRemark = remark;
        LOG.warn("{} says: {}", program, remark);
        // A flood is left in the pipe, where it holds up only its writer.
        if (logged % LOGGED_LINES_A_MINUTE == 0) {
          TimeUnit.NANOSECONDS.sleep(minute + TimeUnit.MINUTES.toNanos(1) - System.nanoTime());
          minute = System.nanoTime();
        }
      }
    } catch (IOException | InterruptedException problem) {
      LOG.debug("No longer reading what {} says", program, problem);
    }
  }
}
