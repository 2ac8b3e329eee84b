package tightknit.yarn;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.util.Random;
import java.util.Set;
import java.util.TreeSet;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;
import org.junit.jupiter.api.Test;

final class AnswerTest extends Fixture {
  @Test
  void aDamagedAnswerIsRefusedOrStillAHealthyFreeSet() throws Exception {
    Set<Device> free = new TreeSet<>();
    for (int id : new int[] {1, 3, 4, 11}) {
      free.add(Device.Builder.newInstance().setId(id).build());
    }
    Question question = new Question(free, 2, false);
    String whole = "7 3,11 4 cost 80";
    assertEquals("3,11", ids(new Answer(whole, 7, question).chosen));

    Random random = new Random(7450);
    String[] pieces = {"", "", "-", ",", " ", "0", "1", "3", "4", "7", "99999999999", "\u00e9"};
    int taken = 0;
    for (int round = 0; round < 20_000; round++) {
      StringBuilder line = new StringBuilder(whole);
      for (int edits = 1 + random.nextInt(3); edits > 0; edits--) {
        int at = random.nextInt(line.length());
        line.replace(at, at + random.nextInt(3), pieces[random.nextInt(pieces.length)]);
      }
      try {
        Answer answer = new Answer(line.toString(), 7, question);
        assertEquals(2, answer.chosen.size(), line::toString);
        assertTrue(free.containsAll(answer.chosen), line::toString);
        assertTrue(
            answer.chosen.stream().noneMatch(gpu -> answer.failed.contains(gpu.getId())),
            line::toString);
        taken++;
      } catch (IOException refusal) {
        assertTrue(refusal.getMessage().endsWith("no answer to `pack 2 1,3,4,11`"));
      }
    }
    assertTrue(taken > 1000 && taken < 19_000, "both outcomes must occur, but it took " + taken);
  }
}
